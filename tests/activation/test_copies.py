"""Wrapping a module's function reaches the copies that other modules imported, and so does undoing it."""

import importlib.util
import sys
from types import ModuleType
from unittest import mock

import pytest

from nemo_automodel_patch.activation import edits as edits_module
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.activation.wrapping import wrap

IMPORTS = {"answer": "from home import answer", "other": "from home import answer as other"}


@pytest.fixture
def load(monkeypatch):
    def load(name, source):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(source, vars(module))
        return module

    return load


@pytest.fixture
def home(load):
    return load("home", "def answer(): return 'stock'")


def patch(module, name="answer"):
    wrap(edits := Edits(), module, name, lambda call: f"patched {call()}")
    return edits


def is_stock(function):
    """A wrapper that outlives its patch gives stock's result too, so the result does not tell."""
    return function() == "stock" and not hasattr(function, "__wrapped__")


@pytest.mark.parametrize("name", IMPORTS)
def test_an_earlier_copy_is_replaced_and_restored(load, home, name):
    user = load("user", IMPORTS[name])
    edits = patch(home)
    assert home.answer() == getattr(user, name)() == "patched stock"
    edits.undo()
    assert is_stock(home.answer) and is_stock(getattr(user, name))


@pytest.mark.parametrize("name", IMPORTS)
def test_a_later_copy_is_restored_and_replaced_again(load, home, name):
    edits = patch(home)
    user = load("user", IMPORTS[name])
    edits.undo()
    assert is_stock(home.answer) and is_stock(getattr(user, name))
    patch(home)
    assert getattr(user, name)() == "patched stock"


def test_wrapping_a_copy_reaches_its_home_and_stacks_on_an_earlier_wrapper(load, home):
    user = load("user", IMPORTS["other"])
    first, second = patch(home), patch(user, "other")
    assert home.answer() == user.other() == "patched patched stock"
    second.undo()
    assert home.answer() == user.other() == "patched stock"
    first.undo()
    assert is_stock(home.answer) and is_stock(user.other)


def test_undoing_leaves_a_copy_that_someone_else_has_replaced(load, home):
    user = load("user", IMPORTS["answer"])
    edits = patch(home)
    user.answer = print
    edits.undo()
    assert user.answer is print and is_stock(home.answer)


def test_a_module_that_is_listed_twice_does_not_hide_a_renamed_copy(load, home, monkeypatch):
    monkeypatch.setitem(sys.modules, "alias", home)
    user = load("user", IMPORTS["other"])
    patch(home)
    assert user.other() == "patched stock"


def test_a_function_that_a_module_gives_on_demand_is_replaced_where_it_is_held(load, home):
    patch(front := load("front", "import home\ndef __getattr__(name): return getattr(home, name)"))
    assert front.answer() == home.answer() == "patched stock"


def test_a_lazy_module_is_not_woken(load, home, tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text("raise RuntimeError('woken')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    monkeypatch.setitem(sys.modules, "lazy", lazy := importlib.util.module_from_spec(spec))
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    load("early", IMPORTS["other"])
    edits = patch(home)
    load("late", IMPORTS["answer"])
    edits.undo()
    with pytest.raises(RuntimeError, match="woken"):
        vars(lazy)


@pytest.mark.parametrize(("source", "searches"), [("", 0), (IMPORTS["answer"], 0), (IMPORTS["other"], 2)])
def test_every_global_is_read_only_when_a_reference_is_not_found_by_name(load, home, source, searches):
    load("user", source)
    with mock.patch.object(edits_module, "_search", wraps=edits_module._search) as search:
        for _ in range(2):
            patch(home).undo()
    assert search.call_count == searches
