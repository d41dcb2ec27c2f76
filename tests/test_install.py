"""run.sh on top of users' environments. Packages are empty stubs, and pip has no index."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from synthetic_data import ROOT, create_zip, write_files

MODULES = (
    "torch filelock huggingface_hub matplotlib numpy PIL pillow_heif regex safetensors scipy tqdm"
)
PYTHON_NAME = f"python{sys.version_info.major}.{sys.version_info.minor}"
# As on Fedora, every environment has a second site directory.
SITE_CUSTOMIZATION = (
    f"import sys; sys.path.append(sys.prefix + '/lib64/{PYTHON_NAME}/site-packages')"
)


def make_metadata(name, version):
    text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return {f"{name}-{version}.dist-info/METADATA": text}


def make_wheel(name, version, source=""):
    files = make_metadata(name, version) | {f"{name}.py": f"{source}\nversion = {version!r}"}
    files[f"{name}-{version}.dist-info/WHEEL"] = "Wheel-Version: 1.0\n"
    files[f"{name}-{version}.dist-info/RECORD"] = ""
    return {f"wheels/{name}-{version}-py3-none-any.whl": create_zip(files)}


@pytest.fixture
def run_script(tmp_path):
    """The user has their own torch and numpy under lib64, and lacks ftfy and torchvision."""
    environment = tmp_path / "user env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (environment / "lib64").unlink(missing_ok=True)
    packages = {f"{name}.py": "" for name in MODULES.split()}
    packages |= make_metadata("torch", "2.9.1+cu118") | make_metadata("numpy", "1.26.0")
    write_files(environment / "lib64" / PYTHON_NAME / "site-packages", packages)
    project = {
        "requirements.txt": "torch>=2.9\ntorchvision\nnumpy\nftfy\n",
        "constraints.txt": "# pins\nftfy==1\nnumpy==2.4.6\ntorch==2.14.1\ntorchvision==0.29.1\n",
        "din_cocoa.py": "import ftfy, numpy, torch; print(ftfy.version, numpy, torch)",
        "site/sitecustomize.py": SITE_CUSTOMIZATION,
    }
    shutil.copy(ROOT / "run.sh", write_files(tmp_path, project))
    variables = {"PYTHON": str(environment / "bin/python"), "PYTHONPATH": str(tmp_path / "site")}
    variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "wheels")}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": ""}

    def run(files):
        write_files(tmp_path, files)
        command = ["bash", tmp_path / "run.sh"]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


def test_pins_apply_only_to_packages_that_the_user_lacks(run_script):
    wheels = make_wheel("ftfy", "1") | make_wheel("ftfy", "2") | make_wheel("numpy", "2.4.6")
    result = run_script(wheels | make_wheel("torchvision", "0.24.1"))
    assert result.stdout.startswith("1 ") and result.stdout.count("user env/lib64") == 2, (
        result.stderr
    )
    assert run_script({}).stderr == ""


def test_unavailable_pin_is_dropped_and_mismatched_torchvision_stops(run_script, tmp_path):
    broken = make_wheel("torchvision", "0.24.1", "raise RuntimeError('torchvision::nms')")
    result = run_script(make_wheel("ftfy", "2") | broken)
    assert "trying other versions" in result.stderr
    assert result.stderr.endswith("pip install --force-reinstall torch torchvision\n")
    assert (result.returncode, result.stdout, list(tmp_path.glob(".venv*"))) == (1, "", [])


def test_conda_torch_without_torchvision_stops_before_installing(run_script, tmp_path):
    result = run_script({"user env/conda-meta/pytorch-2.9.1-cpu_mkl_py311.json": "{}"})
    assert result.stderr.endswith('user env" -c conda-forge torchvision\n')
    assert (result.returncode, list(tmp_path.glob(".venv*"))) == (1, [])


def test_requirements_match_pyproject_and_are_all_pinned():
    def read_names(filename):
        names = re.findall(r"(?m)^\w[\w-]*", (ROOT / filename).read_text())
        return {name.lower().replace("_", "-") for name in names}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == (ROOT / "requirements.txt").read_text().split()
    required = read_names("requirements.txt") | read_names("requirements-dev.txt")
    assert required <= read_names("constraints.txt")
