"""`jitrl bundle`, and the shape of the runtime that it joins."""

import ast
import collections
import shutil
from pathlib import Path

import pytest
from helpers import ALGORITHMS, edited, jitrl, metrics, run, summary, train
from jitrl.runtime import main as unjoined
from jitrl.script import joining
from jitrl.script.bundle import bundled_text, read_sections, top_level_names
from jitrl.script.module import RUNTIME_VERSION, import_script

COUNTER = "--env-id tiny_envs:JaxCounter --env-backend jax --total-timesteps 32"


@pytest.fixture
def older_runtime(monkeypatch):
    """Has the runtime's modules read with this change in them, until it is called with none."""
    read_module = joining.read_module

    def change(old="", new=""):
        def read_changed(name):
            return read_module(name)._replace(code=read_module(name).code.replace(old, new))

        monkeypatch.setattr(joining, "read_module", read_changed)

    return change


def copy(name="ppo"):
    return Path(shutil.copy(ALGORITHMS[name].__file__, "mine.py"))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_our_files_are_up_to_date(name):
    path = Path(ALGORITHMS[name].__file__)
    is_current = path.read_text() == bundled_text(path, read_sections(path))
    assert is_current, "Edit benchmark/runtime/, and run: jitrl bundle algos/*.py"
    assert ALGORITHMS[name].RUNTIME_VERSION == RUNTIME_VERSION


def test_each_module_is_joined_imports_only_earlier_ones_and_has_names_of_its_own():
    folder = joining.RUNTIME_FOLDER
    modules = {str(path.relative_to(folder).with_suffix("")) for path in folder.rglob("[a-z]*.py")}
    assert modules == {*joining.TAIL_MODULES, "vocabulary", "algorithm"}
    order = [Path(name).name for name in joining.TAIL_MODULES]
    place = order.index("streams") + 1
    order[place:place] = ["vocabulary", "algorithm"]
    meanings = collections.defaultdict(set)
    for name in modules - {"algorithm"}:
        tree = ast.parse((folder / f"{name}.py").read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert order.index(node.module.split(".")[-1]) < order.index(Path(name).name), name
                assert not any(each.asname for each in node.names)
        for bound, imported in top_level_names(tree).items():
            is_package = imported and not (imported.name or imported.alias)
            meanings[bound].add("package" if is_package else imported or name)
    assert not {name: homes for name, homes in meanings.items() if len(homes) > 1}


def test_the_modules_train_their_stand_in_without_being_joined():
    flags = "--env-id CartPole-v1 --total-timesteps 100000 --run-dir run"
    assert unjoined.main(flags.split()) == 0
    assert metrics("run")[-1]["train/episode_return"] > 100  # 22 at random


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_copy_gets_today_s_runtime_and_keeps_all_that_is_its_own(
    encoding, newline, older_runtime
):
    path = copy()
    text = path.read_text().replace("class Agent(", "# Mine: déjà vu\nclass Agent(")
    path.write_text(text, encoding, newline=newline)
    path.chmod(0o750)
    expected = path.read_bytes()
    older_runtime("LONGEST_CALL = 32", "LONGEST_CALL = 16")
    assert jitrl("bundle mine.py") == 0 and path.read_bytes() != expected
    older_runtime()
    assert jitrl("bundle mine.py") == 0
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (expected, 0o750)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LONGEST_CALL = 32", "LONGEST_CALL = 8"),
        ("-10, 10)", "-5, 5)"),
        ("# The contract.", "# The contract. Mine."),
    ],
)
def test_an_edit_to_a_generated_part_is_never_lost(old, new, capsys):
    path = copy()
    path.write_text(mine := path.read_text().replace(old, new, 1))
    assert jitrl("bundle mine.py") == 2 and path.read_text() == mine
    assert "has been edited" in capsys.readouterr().err
    assert jitrl("bundle mine.py --force") == 0
    assert path.read_text() == Path(ALGORITHMS["ppo"].__file__).read_text()
    assert [backup.read_text() for backup in Path().glob("mine.py.*.orig")] == [mine]


def test_what_is_no_algorithm_file_is_left_alone(capsys):
    Path("notes.py").write_text("print('hello')")
    assert jitrl("bundle notes.py") == jitrl("bundle missing.py") == 2
    assert "no algorithm file" in capsys.readouterr().err


def test_a_new_runtime_splits_no_row_unless_it_changes_what_is_learned(older_runtime):
    changes = [
        ("LONGEST_CALL = 32", "LONGEST_CALL = 16"),
        ("", ""),
        ("NING_VERSION = ", "NING_VERSION = 9"),
    ]
    for seed, change in enumerate(changes):
        older_runtime(*change)
        path = copy()
        assert jitrl("bundle mine.py") == 0
        train(import_script(path.absolute()), f"{COUNTER} --seed {seed}", f"grid/{seed}")
    train(edited("ppo", ("LONGEST_CALL = 32", "LONGEST_CALL = 8")), f"{COUNTER} --seed 4", "grid/4")
    train(edited("ppo", ("eps=1e-5", "eps=1e-6")), f"{COUNTER} --seed 5", "grid/5")
    assert sorted(row["seeds"] for row in summary()) == ["1", "1", "1", "2"]


def test_a_user_s_name_works_or_gets_a_sentence(capsys):
    own_random = ("from jax import Array\n", "from jax import Array, random\n")
    train(
        edited("ppo", own_random, ("jax.random.split(learner.key", "random.split(learner.key")),
        COUNTER,
    )
    mine = edited("ppo", ("class Agent(", "def bounds(): ...\n\n\nclass Agent("))
    assert run(mine, COUNTER) == jitrl("bundle mine.py") == 2
    assert capsys.readouterr().err.count("defines bounds above its banner") == 2
