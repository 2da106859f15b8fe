def pytest_addoption(parser):
    parser.addoption(
        "--whole-suites",
        action="store_true",
        help="run all of each installed package's tests, rather than one file",
    )
