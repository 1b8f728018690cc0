"""The package works as a user gets it: built as a wheel or fetched with git, and installed elsewhere."""

import ast
import importlib.metadata
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.servers import processes
from support.servers.clusters import STRICT

ROOT = Path(__file__).parents[2]
NOT_SHIPPED = {"tests", "benchmarks", "docs", ".ci", "constraints"}


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def files():
    """Returns the files that a commit of the working tree would hold."""
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [Path(name) for name in listed.split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def shipped(files):
    return [
        path
        for path in files
        if path.parts[0] not in NOT_SHIPPED and (len(path.parts) > 1 or path.suffix == ".py")
    ]


@pytest.fixture(scope="module")
def repository(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a-clone")
    for path in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, folder / path)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        call(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    """Builds the wheel from the sdist, which shows that both are complete."""
    call(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    (built,) = repository.glob("dist/*.whl")
    return built


@pytest.mark.system
def test_the_wheel_holds_every_source_and_data_file_under_one_name(wheel, shipped):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not re.match(r"twostroke-[^/]+\.dist-info/", name)}
    assert names == {f"twostroke/{path}" for path in shipped}


@pytest.mark.system
def test_every_import_is_a_declared_dependency(shipped):
    def normal(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra
    ]
    declared = set(map(normal, project["dependencies"] + extras))
    providers = importlib.metadata.packages_distributions()
    imported = {}
    for path in (path for path in shipped if path.suffix == ".py"):
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0]: path for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported[node.module.partition(".")[0]] = path
    assert "torch" in imported
    assert not {
        module: path
        for module, path in imported.items()
        if module not in sys.stdlib_module_names
        and not declared & set(map(normal, providers.get(module, [])))
    }


def pins_of(variant):
    lines = (ROOT / "constraints" / f"{variant}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@pytest.mark.parametrize("variant", ["cpu", "cu12", "cu13"])
def test_a_constraints_file_pins_both_extras_of_its_variant(variant):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = [
        Requirement(each) for library in ("mooncake", "nixl") for each in extras[f"{library}-{variant}"]
    ]
    pins = pins_of(variant)
    assert pins.keys() == {each.name for each in wanted}
    assert all(pins[each.name] in each.specifier for each in wanted)


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_the_openai_client(source, request, tiny_model, tmp_path):
    from openai import OpenAI

    if source == "wheel":
        target = request.getfixturevalue("wheel")
    else:
        target = f"git+{request.getfixturevalue('repository').as_uri()}"
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    # The dependencies come from the test environment. Its own .pth files, which lead to the checkout, do not.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    call(python, "-m", "pip", "install", *offline, target, cwd=tmp_path)
    found = call(python, "-c", "import twostroke; print(twostroke.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(site)

    # Child processes must not take a folder of that name in the working directory for the package.
    (tmp_path / "twostroke").mkdir()
    (tmp_path / "twostroke" / "__init__.py").write_text("raise ImportError('not the installed copy')")
    flags = ("--model", tiny_model("llama"), "--max-total-tokens", 2048, "--served-model-name", "tiny")
    command, without_shortcuts = [home / "bin" / "twostroke"], {"PYTHONPATH": ""}
    with processes.start(
        "up", *flags, *STRICT, command=command, env=without_shortcuts, cwd=tmp_path
    ) as cluster:
        with OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
            answer = client.chat.completions.create(
                model="tiny",
                messages=[{"role": "user", "content": "Hello!"}],
                max_tokens=8,
                extra_body={"ignore_eos": True},
            )
        assert (answer.choices[0].message.role, answer.usage.completion_tokens) == ("assistant", 8)
        cluster.process.send_signal(signal.SIGTERM)
        assert cluster.wait_exit() == 0
