"""The start-up entry and the hook, each case in a process of its own."""

import sys

import pytest

from tests.support import stand_in
from tests.support.processes import ROOT, Forks, run, run_python
from tests.support.stand_in import MODULE

PRELUDE = f"""
import importlib, sys
import nemo_automodel_patch as patch
MODULE = {MODULE!r}

def protected(cls):
    import torch
    model = cls.__new__(cls)
    torch.nn.Module.__init__(model)
    model.img_context_token_id = 18
    try:
        model(input_ids=torch.tensor([[19, 18, 20]]))
    except patch.AlignmentError:
        return True
    except AttributeError:  # stock went on to the weights, which this hollow model lacks
        return False

def state():
    return patch.status()["strict-insertion"].state
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = stand_in.write(tmp_path_factory.mktemp("stand-in"))
    with Forks("import torch._dynamo", env={"PYTHONPATH": str(folder)}) as forks:
        yield lambda code, **env: forks.run(f"exec({PRELUDE!r})\n{code}", **env)


def test_start_up_imports_nothing_but_five_modules_of_ours():
    """With -S no other package's start-up entry has imported anything first. `site` itself needs `os`."""
    code = (
        "import os, sys; before = set(sys.modules);"
        "import nemo_automodel_patch.activation.hook as hook; hook.start(); print(*set(sys.modules) - before)"
    )
    imported = run([sys.executable, "-S", "-c", code], cwd=ROOT).stdout.split()
    assert [name.partition(".")[0] for name in imported] == ["nemo_automodel_patch"] * 5


@pytest.mark.parametrize(
    ("name", "value", "words"), [("MAX_MASKED", "5%", "must be a share"), ("FSDP_VISON", "1", "is not a setting")]
)
def test_start_up_names_a_bad_setting_once_and_goes_on(name, value, words):
    done = run_python("print('ran')", env={f"NEMO_AUTOMODEL_PATCH_{name}": value})
    assert done.stdout == "ran\n" and done.stderr.count(f"NEMO_AUTOMODEL_PATCH_{name} {words}") == 1
    assert run_python("").stderr == ""


def test_importing_the_model_is_enough_and_logs_one_line(python):
    done = python(
        "assert state() == 'waiting'\n"
        "module = importlib.import_module(MODULE)\n"
        "assert state() == 'live' and protected(module.ModelClass)\n"
        "assert type(module.__loader__).__name__ == type(module.__spec__.loader).__name__ == 'SourceFileLoader'\n"
        "patch.revert(); patch.apply(); importlib.reload(module)"
    )
    assert done.stderr.count("is live") == 1


def test_the_line_goes_through_logging_where_that_is_set_up(python):
    done = python("import logging; logging.basicConfig(level='INFO'); importlib.import_module(MODULE)")
    assert done.stderr.count("is live") == done.stderr.count("INFO:nemo_automodel_patch:") == 1


def test_apply_and_revert_are_idempotent_and_work_after_the_import(python):
    python(
        "patch.revert(); patch.revert()\n"
        "cls = importlib.import_module(MODULE).ModelClass\n"
        "stock = dict(vars(cls))\n"
        "assert state() == 'off' and not protected(cls)\n"
        "patch.apply(); once = cls.forward; patch.apply()\n"
        "assert state() == 'live' and protected(cls) and cls.forward is once\n"
        "patch.revert()\n"
        "assert dict(vars(cls)) == stock"
    )


def test_a_wrapper_on_top_of_ours_survives_revert_and_apply(python):
    python(
        "import functools\n"
        "cls = importlib.import_module(MODULE).ModelClass\n"
        "ours = cls.forward\n"
        "cls.forward = theirs = functools.wraps(ours)(lambda *args, **kwargs: ours(*args, **kwargs))\n"
        "patch.revert()\n"
        "assert cls.forward is theirs and not protected(cls)\n"
        "patch.apply()\n"
        "assert protected(cls)"
    )


def test_a_reload_is_patched_and_the_old_class_stays_so(python):
    python(
        "module = importlib.import_module(MODULE)\n"
        "old, new = module.ModelClass, importlib.reload(module).ModelClass\n"
        "assert old is not new and protected(old) and protected(new)\n"
        "patch.revert()\n"
        "assert not protected(old) and not protected(new)"
    )


def test_no_thread_sees_the_class_unpatched(python):
    python(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def use(index):\n"
        "    index % 2 and patch.apply()\n"
        "    return protected(importlib.import_module(MODULE).ModelClass)\n"
        "assert all(ThreadPoolExecutor(8).map(use, range(8)))\n"
        "assert not hasattr(sys.modules[MODULE].ModelClass.forward.__wrapped__, '__wrapped__')"
    )


def test_it_works_beside_another_hook_that_asks_every_finder(python):
    python(
        "import importlib.util\n"
        "class Other:\n"
        "    busy = False\n"
        "    def find_spec(self, name, path=None, target=None):\n"
        "        if name == MODULE and not self.busy:\n"
        "            self.busy = True\n"
        "            try: return importlib.util.find_spec(name)\n"
        "            finally: self.busy = False\n"
        "sys.meta_path.insert(0, Other()); sys.meta_path.insert(2, Other())\n"
        "assert protected(importlib.import_module(MODULE).ModelClass)"
    )


def test_an_import_around_the_hook_is_reported_and_mended(python):
    python(
        "import importlib.machinery\n"
        "sys.meta_path.insert(0, importlib.machinery.PathFinder)\n"
        "cls = importlib.import_module(MODULE).ModelClass\n"
        "assert state() == 'failed'\n"
        "patch.apply()\n"
        "assert protected(cls)"
    )


@pytest.mark.parametrize(("value", "on"), [("0", False), ("false", False), ("1", True), ("o", True)])
def test_the_off_switch_wins_over_apply_and_a_typo_is_on(python, value, on):
    code = f"patch.apply(); assert protected(importlib.import_module(MODULE).ModelClass) is {on}; print(state())"
    assert python(code, NEMO_AUTOMODEL_PATCH=value).stdout.strip() == ("live" if on else "off")


@pytest.mark.each_release
def test_the_class_behind_automodels_alias_is_the_protected_one():
    from nemo_automodel.models.nemotron_omni.model import NemotronOmniForConditionalGeneration as aliased

    assert aliased is sys.modules[MODULE].ModelClass and hasattr(aliased.forward, "__wrapped__")


@pytest.mark.automodel
def test_the_real_automodel_through_its_registry_its_alias_and_a_reload():
    done = run_python(
        PRELUDE
        + """
from nemo_automodel._transformers.registry import ModelRegistry
assert patch.status()["composite-model"].state == "live" and "nemo_automodel_patch.model.composite" not in sys.modules
from nemo_automodel.models.nemotron_omni.model import NemotronOmniForConditionalGeneration as cls
assert protected(cls) and protected(importlib.reload(sys.modules[MODULE]).ModelClass)
assert "failed" not in {each.state for each in patch.status().values()}, patch.status()
""",
        env={"NEMO_AUTOMODEL_PATCH_COMPOSITE": "1"},
    )
    assert done.stderr.count("is live") == 1
