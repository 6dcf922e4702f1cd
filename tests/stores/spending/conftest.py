import pytest

from tests.stores.spending.places import PLACES


@pytest.fixture(params=PLACES)
def place(request, tmp_path):
    return PLACES[request.param](request, tmp_path)


@pytest.fixture
def store(place):
    return place.name
