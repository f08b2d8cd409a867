"""Each way to install gives a zurau that needs no checkout. Run by `make test-install`."""

import os
import shlex
import shutil

import pytest

from harness import run
from harness.process import ROOT

BUILD_TIME = 3600
pytestmark = [pytest.mark.apart, pytest.mark.timeout(2 * BUILD_TIME)]

# Both builds use one folder, so that the dependencies are compiled once.
TARGET = os.environ.get("CARGO_TARGET_DIR", ROOT / "target/install")


def cargo(folder, *arguments):
    command = ["cargo", *arguments]
    run("env", "-C", folder, f"CARGO_TARGET_DIR={TARGET}", *command, timeout=BUILD_TIME)


def install(folder, prefix, *source):
    flags = shlex.split(os.environ.get("INSTALL_FLAGS", ""))
    cargo(folder, "install", "--locked", "--root", prefix, *flags, *source)


def from_the_archive(scratch, prefix):
    run("tar", "-xzf", os.environ["ZURAU_ARCHIVE"], "-C", prefix, "--strip-components=1")


def from_the_packaged_crates(scratch, prefix):
    packaging = ["--workspace", "--locked", "--allow-dirty", "--no-verify"]
    cargo(ROOT, "package", *packaging, "--target-dir", scratch)
    layers = [f"zurau-{it}" for it in ("zk", "wire", "storage", "client", "broker", "tools")]
    for name in ("zurau", *layers):
        [crate] = scratch.glob(f"package/{name}-[0-9]*.crate")
        (scratch / name).mkdir()
        run("tar", "-xzf", crate, "-C", scratch / name, "--strip-components=1")
    # The unpacked layers stand in for the registry's. The other versions stay as locked.
    patch = [f"--config=patch.crates-io.{it}.path='{scratch}/{it}'" for it in layers]
    cargo(scratch / "zurau", "fetch", *patch)
    install(scratch, prefix, "--path", "zurau", *patch)


def from_a_git_url(scratch, prefix):
    run("git", "clone", "--bare", ROOT, scratch / "zurau.git")
    install(scratch, prefix, "--git", (scratch / "zurau.git").as_uri(), "zurau")


@pytest.mark.parametrize("way", [from_the_archive, from_the_packaged_crates, from_a_git_url])
def test_the_installed_binary_gives_the_failover_lesson(way, tmp_path):
    scratch, prefix, elsewhere = (tmp_path / name for name in ("scratch", "prefix", "elsewhere"))
    for folder in (scratch, prefix, elsewhere):
        folder.mkdir()
    way(scratch, prefix)
    shutil.rmtree(scratch)

    lesson = [prefix / "bin/zurau", "lesson", "controller-failover", "--auto"]
    assert "/controller" in run("env", "-C", elsewhere, *lesson, timeout=300).stdout
    assert not list(elsewhere.iterdir())
