"""The back ends that carry sums between ranks, and the choice among them."""

from collections.abc import Sequence

from dbx_lib import console
from dbx_lib.launch import network
from dbx_lib.launch.messages import Backend, Hello


def choose_backend(usual: Backend, peers: Sequence[Hello], interface: str | None) -> Backend:
    """The launcher's `usual` one, unless that would listen needlessly, or could not connect."""
    if usual == "tensorflow" and all(network.is_loopback(peer.endpoint) for peer in peers):
        return "loopback"
    if usual != "horovod" or len({peer.host for peer in peers}) == 1:
        return usual
    # Horovod's Gloo sends its sums to the address of each host's name, whatever it is told.
    for peer in peers:
        address, chosen = peer.gloo_address, peer.endpoint.rpartition(":")[0]
        if address is None or address == chosen:
            continue
        if interface or not address or network.is_loopback(address):
            console.warn(
                f"The host name {peer.host} resolves to {address or 'nothing'}, not to {chosen}, "
                "and Horovod's Gloo can only follow the name. So TensorFlow sums the gradients, "
                "with the same result. For Horovod's sums, put that address in /etc/hosts."
            )
            return "tensorflow"
    return usual
