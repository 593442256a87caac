"""Each way of installing gives four programs that run away from the checkout."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from interface import PROGRAMS
from mock_hub import MockHub
from support import BUILD, ROOT, execute, unsanitized

pytestmark = unsanitized
# What is tested is the files and their places, so the build from scratch is made as cheap as can be.
QUICK = ["-Doptimization=0", "-Dc_args=-DKEEP_LOOPS", "-Ddebug=false", "-Dcuda=disabled", "-Dtests=false"]


def shell(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


def check_programs(prefix, model, folder):
    def run(program, *arguments):
        return execute(prefix / "bin" / program, *arguments, env={}, cwd=folder).stdout

    for program in PROGRAMS:
        assert run(program, "--version").startswith(f"{program} ")
        assert f"\n  {program} " in run(program, "--help").partition("\nExamples:")[2]
    run("offload-pack", model, "-o", "model.pack")
    greedy = ["--raw", "--temp", 0, "--no-profile", "--trace-out", "run.trace"]
    assert run("offload-run", "-m", "model.pack", "-p", "a", "-n", 2, *greedy) == "bc\n"
    assert "belady" in run("offload-bench", "hits", "run.trace", "--slots", "50%")
    command = [
        prefix / "bin/offload-serve",
        "-m",
        model,
        "--port",
        "0",
        "--no-profile",
        "--state-dir",
        folder / "states",
    ]
    with subprocess.Popen(command, env={}, stderr=subprocess.PIPE, text=True) as server:
        listening = any("http://127.0.0.1:" in line for line in server.stderr)
        server.terminate()
        assert listening and server.wait(60) == 0


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The build under test, installed and then moved."""
    folder = tmp_path_factory.mktemp("installed")
    shell("meson", "install", "-C", BUILD, "--no-rebuild", "--quiet", "--destdir", folder / "root")
    return next((folder / "root").rglob("bin/offload-run")).parents[1].rename(folder / "else where")


def test_an_installed_prefix_can_be_moved(prefix, demo_model, tmp_path):
    check_programs(prefix, demo_model, tmp_path)


def test_the_manuals_example_builds_against_the_installed_header(prefix, demo_model, tmp_path):
    (tmp_path / "example.c").write_text(
        (ROOT / "docs/reference/library.md").read_text().split("```c\n")[1].split("```")[0]
    )
    (tmp_path / "prefix").symlink_to(prefix)
    description = next(prefix.rglob("offload.pc"))
    query = ["--define-variable=prefix=prefix", "--cflags", "--libs", "./offload.pc"]
    flags = shell("pkg-config", *query, cwd=description.parent).split()
    strict = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{description.parents[1]}"]
    shell("cc", *strict, "example.c", *flags, "-o", "example", cwd=tmp_path)
    assert execute(tmp_path / "example", demo_model, "abc").stdout.startswith("defgh")


@pytest.mark.parametrize("program", PROGRAMS)
def test_man_pages_format_cleanly_and_name_the_flags(prefix, program):
    page = prefix / f"share/man/man1/{program}.1"
    assert shell("groff", "-man", "-ww", "-z", page) == ""
    text = shell("groff", "-man", "-Tascii", "-P-cbou", page)
    assert all(part in text for part in ("SYNOPSIS", "EXAMPLES", "--mirror PATH", "--help"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("offload-run --cache-", "--cache-slots --cache-policy --cache-list --cache-remove"),
        ("offload-run --prefetch o", "on off"),
        ("offload-run -m ", ""),
        ("offload-serve --api", "--api-key --api-key-file"),
        ("offload-pack x --type Q4", "Q4_K_M Q4_K_S Q4_K Q4_0"),
        ("offload-bench h", "hits"),
        ("offload-bench hits --sv", "--svg"),
    ],
)
def test_bash_completes(prefix, line, expected):
    words = line.split(" ")
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _offload "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}" """
    completion = prefix / "share/bash-completion/completions" / words[0]
    environment = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}
    assert shell("bash", "-c", script, completion, *words, env=environment).strip() == expected


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("clone") / "offload"
    shell("git", "clone", "--quiet", ROOT.as_uri(), folder)
    shell("meson", "setup", "build", *QUICK, f"--prefix={folder.parent / 'prefix'}", cwd=folder)
    shell("ninja", "-C", folder / "build")
    return folder


def lend_objects(clone, source):
    """Saves compiling a file again where the archive has the same one. ninja still misses any that it lacks."""
    for file in source.rglob("*.[ch]"):
        original = clone / file.relative_to(source)
        assert file.read_bytes() == original.read_bytes()
        shutil.copystat(original, file)
    for file in [*clone.glob("build/**/*.o"), *clone.glob("build/.ninja_*")]:
        copy = source / "build-package" / file.relative_to(clone / "build")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, copy)


@pytest.mark.reference
@pytest.mark.slow
def test_a_clone_installs(clone, demo_model, tmp_path):
    shell("meson", "install", "-C", clone / "build")
    check_programs(clone.parent / "prefix", demo_model, tmp_path)


@pytest.mark.reference
@pytest.mark.slow
def test_the_demo_says_when_its_model_cannot_be_had_and_runs_another(clone, tmp_path):
    with contextlib.closing(MockHub()) as hub:
        said = shell(clone / "bootstrap", "demo", *QUICK, env=hub.environment(tmp_path) | {"PATH": os.environ["PATH"]})
    assert hub.requests and "could not be had" in said and said.startswith("defghijklmnopqrstuvwxyz\n")


@pytest.mark.reference
@pytest.mark.slow
def test_a_source_archive_builds_a_debian_package(clone, demo_model, tmp_path):
    if not shutil.which("dpkg-deb"):
        pytest.skip("this system does not use Debian packages")
    shell("meson", "dist", "--no-tests", "--formats", "gztar", "-C", clone / "build")
    shutil.unpack_archive(next(clone.glob("build/meson-dist/*.tar.gz")), tmp_path)
    source = next(tmp_path.glob("offload-*"))
    lend_objects(clone, source)
    shell(source / "bootstrap", "package", *QUICK)
    package = Path(shutil.move(next(source.glob("build-package/*.deb")), tmp_path))
    shutil.rmtree(source)
    depends = shell("dpkg-deb", "--field", package, "Depends")
    assert all(library in depends for library in ("libc6", "liburing", "libmicrohttpd", "libedit"))
    shell("dpkg-deb", "--extract", package, tmp_path / "root")
    check_programs(tmp_path / "root/usr", demo_model, tmp_path)
