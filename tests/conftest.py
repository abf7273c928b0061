import pytest
import torch
from hypothesis import settings
from support import CLASSES, save_image, shapes, train_small_cnn
from typer.testing import CliRunner

from advmint.cli.commands import app

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# The tensors here are tiny, and a second thread would only wait for the first.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def trained_weights():
    return [train_small_cnn(seed).state_dict() for seed in (0, 1)]


@pytest.fixture
def cnn(trained_weights):
    from support import small_cnn

    model = small_cnn()
    model.load_state_dict(trained_weights[0])
    return model


@pytest.fixture
def batch():
    return shapes(6, seed=5)


@pytest.fixture(scope="session")
def workshop(tmp_path_factory, trained_weights):
    """A user's folder: `photos/` in class folders, and `models.py` with two trained models."""
    root = tmp_path_factory.mktemp("workshop")
    images, labels = shapes(60, seed=9)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_image(root / "photos" / CLASSES[label] / f"{index:02}.png", image)
    for name, weights in zip(("first", "second"), trained_weights, strict=True):
        torch.save(weights, root / f"{name}.pt")
    (root / "models.py").write_text(
        "from pathlib import Path\nimport torch\nfrom support import *\n\n"
        "def _load(name):\n    model = small_cnn()\n"
        "    model.load_state_dict(torch.load(Path(__file__).with_name(name)))\n    return model\n\n"
        "def first():\n    return _load('first.pt')\n\n"
        "def second():\n    return _load('second.pt')\n\n"
        "def rounding():\n    return torch.nn.Sequential(Rounding(), second())\n\n"
        "def noisy():\n    return torch.nn.Sequential(Noisy(), second())\n\n"
        "def background():\n    return torch.nn.Sequential(second(), torch.nn.ConstantPad1d((1, 0), -99.0))\n"
    )
    return root


@pytest.fixture
def cli(workshop, tmp_path, monkeypatch):
    """Runs a command line in a scratch folder that holds the workshop's files, and returns what it printed."""
    for entry in workshop.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        result = CliRunner().invoke(
            app, line.split() if isinstance(line, str) else line, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return " ".join(result.output.split())

    return run
