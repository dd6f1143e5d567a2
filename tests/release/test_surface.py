"""The public interface of bf81887 may grow, and no more. Never regenerate the stored files."""

import argparse

import pytest

from tests.release import surface
from tests.release.pinned import assert_kept, breaks, released

pytestmark = [pytest.mark.short, pytest.mark.usefixtures("in_process")]


@pytest.mark.parametrize("part", released("surface"))
def test_the_released_interface_is_still_there(part):
    assert_kept(released("surface")[part], surface.PARTS[part]())


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda a, b=1, new=0, *, newer=0, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, renamed=1, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
    ],
)
def test_a_function_may_gain_only_optional_arguments(later, is_kept):
    old = surface.arguments_of(lambda a, b=1, *, c=2: None)
    assert (not breaks(old, surface.arguments_of(later))) == is_kept


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        ({"--kind": {"choices": ["c", "b", "a"]}, "--new": {}}, True),
        ({"--kind": {"choices": ["a"]}}, False),
        ({"--kind": {"choices": ["a", "b"], "default": "a"}}, False),
        ({"--sort": {"choices": ["a", "b"]}}, False),
        ({"--kind": {"choices": ["a", "b"]}, "--new": {"required": True}}, False),
    ],
)
def test_a_command_may_gain_only_choices_and_optional_flags(later, is_kept):
    def describe(flags):
        parser = argparse.ArgumentParser()
        for name, options in flags.items():
            parser.add_argument(name, **options)
        return surface.commands(parser)

    assert (not breaks(describe({"--kind": {"choices": ["a", "b"]}}), describe(later))) == is_kept
