"""Outputs keep the names and columns of bf81887. Never regenerate the stored files."""

import pytest

from tests.release import outputs
from tests.release.pinned import assert_kept, released

pytestmark = [pytest.mark.short, pytest.mark.usefixtures("in_process")]


@pytest.mark.parametrize("kind", outputs.KINDS)
def test_predictions_reports_and_exports_keep_their_names_and_columns(kind, tmp_path, tracking_uri):
    assert_kept(released("outputs")[kind], outputs.describe(kind, tmp_path, tracking_uri))
