import pytest


@pytest.fixture(params=["redis", "postgres"])
def url(request):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return request.getfixturevalue("postgres_url")


@pytest.fixture(params=["redis", "postgres"])
def server(request):
    """One that the test may kill."""
    return request.getfixturevalue(f"{request.param}_server")
