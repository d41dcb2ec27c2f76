#!/usr/bin/env bash
# Install the dependencies if necessary (docs/install.md), then pass the arguments on.
# `bash run.sh --help` lists them, and `bash run.sh test` runs the tests.
set -e
root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

modules="torchvision filelock ftfy huggingface_hub matplotlib numpy PIL pillow_heif regex"
modules="$modules safetensors scipy tqdm"
requirements=$root/requirements.txt
case "${1:-}" in
  test | speed)
    modules="$modules build hatchling hypothesis open_clip pytest sklearn transformers"
    requirements=$root/requirements-dev.txt
    ;;
esac

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

has_modules() { # PYTHON MODULE..., and a supported torch. Importing them would take seconds.
  "$1" -P -c 'import sys, importlib.metadata as m, importlib.util as u
torch = [int(part) for part in m.version("torch").split(".")[:2]]
is_old = sys.version_info < (3, 11, 4) or torch < [2, 9]
sys.exit(is_old or not all(map(u.find_spec, sys.argv[1:])))' "${@:2}" 2>/dev/null
}

can_import_torchvision() { # PYTHON. It fails if torchvision was compiled for another torch.
  "$1" -P -c 'import torchvision' 2>/dev/null
}

list_site_directories() {
  "$base" -P -c 'import sys; print(*sys.path, sep="\n")' | grep -- '-packages$'
}

merge_constraints() { # FILE: its pins, less those of the packages that the user already has
  "$base" -P -c 'import re, sys, importlib.metadata as m
for pin in re.findall(r"(?m)^[\w.-]+==\S+", open(sys.argv[1]).read()):
    name = pin.split("==")[0]
    try:
        version = m.version(name)
    except m.PackageNotFoundError:
        if name != "torchvision":  # pip selects the one that matches their torch
            print(pin)
    else:
        if name in ("torch", "torchvision", "numpy"):
            print(f"{name}=={version}")' "$1"
}

install_dependencies() { # into $venv, on top of the user's torch if any: it suits their driver
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' ||
    exit_with_error "Python 3.11.4 or later is needed; name one in PYTHON"
  echo "installing into $venv; this happens once" >&2
  local pins=$venv/installing # while this file exists, the environment may be incomplete
  local required='^(httpcore2|httpx2)=='
  mkdir -p "$venv" && cp "$root/constraints.txt" "$pins"
  "$base" -m venv "$venv"
  if has_modules "$base"; then
    site=$("$python" -P -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    list_site_directories >"$site/own-torch.pth"
    merge_constraints "$root/constraints.txt" >"$pins"
    required='^(httpcore2|httpx2|torch|torchvision|numpy)=='
  fi
  local pip=("$python" -P -m pip install --quiet -r "$requirements" -c "$pins")
  if ! "${pip[@]}" --only-binary :all: >&2; then
    echo "the tested versions cannot be installed here; trying other versions" >&2
    remaining=$(grep -E "$required" "$pins" || true)
    echo "$remaining" >"$pins"
    "${pip[@]}" --prefer-binary >&2
  fi
  if [ "$venv" != "$root/.venv" ] && ! can_import_torchvision "$python"; then
    rm -rf "$venv"
    exit_with_error "torchvision does not match the torch of $base. Install both from one source:" \
      "$base -m pip install --force-reinstall torch torchvision"
  fi
  rm "$pins"
}

base=${PYTHON:-python3}
python=$base
prefix=$("$base" -c 'import sys; print(sys.prefix)')
if compgen -G "$prefix/conda-meta/pytorch-[0-9]*" >/dev/null &&
  ! compgen -G "$prefix/conda-meta/torchvision-[0-9]*" >/dev/null &&
  has_modules "$base" && ! can_import_torchvision "$base"; then
  exit_with_error "conda's torch needs conda's torchvision:" \
    "conda install --prefix \"$prefix\" -c conda-forge torchvision"
fi
# shellcheck disable=SC2086
if ! has_modules "$base" $modules; then
  venv=$root/.venv
  if has_modules "$base" && [ "$prefix" != "$venv" ]; then
    venv=$root/.venv-$(list_site_directories | cksum | cut -d ' ' -f 1) # one for each torch
  fi
  python=$venv/bin/python
  if [ -e "$venv/installing" ] || ! has_modules "$python" $modules; then
    install_dependencies
  fi
fi

if [ "${1:-}" = test ]; then
  shift
  cd "$root" && exec "$python" -m pytest "$@"
fi
# -P keeps files in the working directory from shadowing modules.
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -P -m din_cocoa "$@"
