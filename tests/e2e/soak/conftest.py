def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, default=20, help="how long the soak lasts")
    parser.addoption("--serve-flags", default="", help="more flags for the soak's `deltad serve`")
