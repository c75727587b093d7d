"""`jitrl bundle`, and what counts as an edit of the core."""

import shutil
from pathlib import Path

import pytest
from helpers import ALGORITHMS, ALL_FILES, edited, jitrl, reformatted, summary, train
from jitrl.script import sections
from jitrl.script.module import CORE_VERSION, import_script

COUNTER = "--env-id tiny_envs:JaxCounter --env-backend jax --total-timesteps 32"
MASTER = Path(ALGORITHMS["ppo"].__file__).read_text()


def copy(name="ppo"):
    return Path(shutil.copy(ALGORITHMS[name].__file__, "mine.py"))


def as_released(monkeypatch, old, new):
    """Write a copy with another core, and have that count as one of an earlier release."""
    text = MASTER.replace(old, new, 1)
    assert text != MASTER
    monkeypatch.setitem(
        sections.RELEASED_CORES, sections.fingerprint(sections.split_file(text).core), 2
    )
    return text


@pytest.mark.parametrize("name", ALL_FILES)
def test_every_file_has_the_types_and_the_core_of_ppo_py(name):
    own = sections.split_file(Path(ALL_FILES[name].__file__).read_text())
    master = sections.split_file(MASTER)
    assert (own.types, own.core) == (master.types, master.core), "Run: jitrl bundle algos/*.py"
    assert ALL_FILES[name].CORE_VERSION == CORE_VERSION


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_copy_gets_today_s_core_and_keeps_all_that_is_its_own(encoding, newline, monkeypatch):
    def write(text):
        own = text.replace("class Agent(", "# Mine: déjà vu\nclass Agent(")
        path.write_text(own, encoding, newline=newline)
        return path.read_bytes()

    path = copy()
    path.chmod(0o750)
    expected = write(MASTER)
    write(as_released(monkeypatch, "steps_per_call = 20", "steps_per_call = 10"))
    assert jitrl("bundle mine.py") == 0
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (expected, 0o750)


def test_formatting_is_no_edit_and_a_comment_in_the_core_is_kept_beside_the_file():
    path = copy()
    mine = reformatted(MASTER).replace("def train(", "# My note.\ndef train(")
    path.write_text(mine)
    assert sections.learning_identity(mine.encode()) == sections.learning_identity(MASTER.encode())
    assert jitrl("bundle mine.py") == 0
    assert path.read_text().endswith(sections.split_file(MASTER).core)
    assert [backup.read_text() for backup in Path().glob("mine.py.*.orig")] == [mine]


def test_an_import_that_the_core_needs_comes_back():
    path = copy()
    path.write_text(MASTER.replace("import shlex\n", ""))
    assert jitrl("bundle mine.py") == 0
    assert import_script(path.absolute()).shlex


@pytest.mark.parametrize(
    ("old", "new"), [("steps_per_call = 20", "steps_per_call = 8"), ("-10, 10)", "-5, 5)")]
)
def test_an_edit_to_the_types_or_the_core_is_never_lost(old, new, capsys):
    path = copy()
    path.write_text(mine := MASTER.replace(old, new, 1))
    assert jitrl("bundle mine.py") == 2 and path.read_text() == mine
    assert "has been edited" in capsys.readouterr().err
    assert jitrl("bundle mine.py --force") == 0
    assert path.read_text() == MASTER
    assert [backup.read_text() for backup in Path().glob("mine.py.*.orig")] == [mine]


def test_what_is_no_algorithm_file_is_left_alone(capsys):
    Path("notes.py").write_text("print('hello')")
    assert jitrl("bundle notes.py") == jitrl("bundle missing.py") == 2
    assert "not an algorithm file" in capsys.readouterr().err


def test_a_new_core_splits_no_row_unless_it_changes_what_is_learned(monkeypatch):
    texts = [
        as_released(monkeypatch, "steps_per_call = 20", "steps_per_call = 10"),
        MASTER,
        as_released(monkeypatch, "NING_VERSION = ", "NING_VERSION = 9"),
        MASTER.replace("steps_per_call = 20", "steps_per_call = 8"),
        MASTER.replace("eps=1e-5", "eps=1e-6"),
    ]
    for seed, text in enumerate(texts):
        Path("mine.py").write_text(text)
        train(import_script(Path("mine.py").absolute()), f"{COUNTER} --seed {seed}", f"grid/{seed}")
    assert sorted(row["seeds"] for row in summary()) == ["1", "1", "1", "2"]


def test_a_copy_may_import_and_define_what_it_likes():
    imports = "from jax import Array, random\nfrom flax import struct\n"
    mine = edited(
        "ppo",
        ("from jax import Array\n", imports),
        ("jax.random.split(learner.key", "random.split(learner.key"),
        ("class Agent(", "@struct.dataclass\nclass bounds: ...\n\n\nclass Agent("),
    )
    train(mine, COUNTER)
    assert jitrl("bundle mine.py") == 0


def test_bundling_never_replaces_a_function_of_the_user_s(capsys):
    edited("ppo", ("class Agent(", "def restore(): ...\n\n\nclass Agent("))
    assert jitrl("bundle mine.py") == 2
    assert "restore" in capsys.readouterr().err
