import json
from zipfile import ZipFile

import pytest

from tests.compat.releases import RELEASED, date_models


@pytest.fixture(params=sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def archive(release, tmp_path):
    """A folder with the files that the release wrote."""
    with ZipFile(release / "files.zip") as file:
        file.extractall(tmp_path)
    date_models(tmp_path)
    return tmp_path


@pytest.fixture
def expected(archive):
    """What the release made of them."""
    return json.loads((archive / "expected.json").read_text())
