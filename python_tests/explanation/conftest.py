from python_tests.models.conftest import tiny  # noqa: F401
