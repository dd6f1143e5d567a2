import os
from types import SimpleNamespace

import pytest

from dbx_lib.compat import patching


def test_an_attribute_is_put_back_after_an_error():
    owner = SimpleNamespace(value=1)
    with pytest.raises(KeyError, match="2"), patching.attribute(owner, "value", 2):
        raise KeyError(owner.value)
    assert owner.value == 1


def test_an_attribute_that_has_moved_is_not_made_up():
    with pytest.raises(AttributeError, match="gone"), patching.attribute(os, "gone", 2):
        pass


def test_variables_are_put_back_or_removed(monkeypatch):
    monkeypatch.setenv("DBX_LIB_OLD", "before")
    with patching.environment(DBX_LIB_OLD="", DBX_LIB_NEW="new"):
        assert (os.environ["DBX_LIB_OLD"], os.environ["DBX_LIB_NEW"]) == ("", "new")
    assert (os.environ["DBX_LIB_OLD"], os.environ.get("DBX_LIB_NEW")) == ("before", None)
