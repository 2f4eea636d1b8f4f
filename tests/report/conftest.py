from testkit.browser import browser, browser_page  # noqa: F401
