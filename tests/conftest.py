import contextlib
import functools
import http.server
import json
import os
import shutil
import threading
import urllib.request

import open_clip
import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file
from synthetic_data import write_photos

from din_cocoa.cli import main as cli
from din_cocoa.utils import downloads

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.deterministic = True  # tests compare runs bit for bit
TEXT_TOWER = {"width": 64, "heads": 1, "layers": 2}
IMAGE_TOWERS = {
    "resnet": {"layers": (1, 2, 1, 1), "width": 4, "image_size": 64},
    "vit": {"layers": 3, "width": 128, "patch_size": 16, "image_size": 64},
}


@pytest.fixture(scope="session")
def create_tiny_clip(tmp_path_factory):
    """A factory of small random CLIPs. It returns open_clip's model and its weights file."""

    @functools.cache
    def create_clip(kind="resnet"):
        torch.manual_seed(0)
        config = {"embed_dim": 32, "vision_cfg": IMAGE_TOWERS[kind], "text_cfg": TEXT_TOWER}
        config["quick_gelu"] = True
        model = open_clip.CLIP(**config).eval()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.data.uniform_(1, 2), module.bias.data.normal_(0, 0.1)
                module.running_var.uniform_(0.5, 1), module.running_mean.normal_(0, 0.1)
        file = tmp_path_factory.mktemp("weights") / "open_clip_model.safetensors"
        save_file(model.state_dict(), file)
        file.with_name("open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        return model, str(file)

    return create_clip


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def photo_directory(tmp_path):
    return write_photos(tmp_path / "my photos")


@pytest.fixture
def run_command(tmp_path, create_tiny_clip, capsys):
    """Runs the command line on the small CLIP, and returns its exit code, stdout and stderr."""

    def run(name, *arguments):
        parser = cli.create_command_parser()[1].get(name)
        flags = {"--cache": tmp_path / "cache", "--device": DEVICE}
        if parser:
            flags = {flag: flags[flag] for flag in flags if flag in parser.format_usage()}
        else:
            flags |= {"--out": tmp_path / "runs", "--recipe": "fast", "--compile": "no"}
        if not parser or (name == "learn" and not os.path.exists(arguments[0])):
            flags["--backbone"] = create_tiny_clip()[1]
        argv = [name, *(word for pair in flags.items() for word in pair), *arguments]
        return cli.main(list(map(str, argv))), *capsys.readouterr()

    return run


@pytest.fixture
def run_experiment(run_command):
    """Runs one experiment, and returns its result with its directory and its output."""

    def run(*arguments):
        code, out, err = run_command(*arguments)
        assert code == 0, err
        with open(path := out.strip().splitlines()[-1]) as file:
            return json.load(file) | {"directory": os.path.dirname(path), "out": out, "err": err}

    return run


@pytest.fixture
def server(monkeypatch):
    """A loopback mirror of `files`. `faults` lists the failures of the next requests."""
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (0, 0))
    usage = shutil.disk_usage(".")._replace(free=10**12)  # synthetic archives declare real sizes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    urlopen = urllib.request.urlopen

    def open_local_url(request, **options):
        assert request.full_url.startswith((mirror.url, "file:")), request.full_url
        return urlopen(request, **options)

    monkeypatch.setattr(urllib.request, "urlopen", open_local_url)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = mirror.faults.pop(0) if mirror.faults else None
            start = 0 if fault == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
            mirror.requests.append((self.path[1:], start))
            if fault in (400, 500) or self.path[1:] not in mirror.files:
                return self.send_error(fault or 404)
            body = mirror.files[self.path[1:]][start:]
            content_type = "text/html" if fault == "web page" else "application/octet-stream"
            self.send_response(206 if start else 200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # the client was killed
                self.wfile.write(body[: len(body) // 2])
                threading.Event().wait(mirror.delay)
                self.wfile.write(b"" if fault == "truncated" else body[len(body) // 2 :])

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mirror:
        mirror.files, mirror.faults, mirror.requests, mirror.delay = {}, [], [], 0
        mirror.url = f"http://127.0.0.1:{mirror.server_port}"
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        yield mirror
        mirror.shutdown()
