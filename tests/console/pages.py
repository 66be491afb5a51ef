"""Reading the console, and running its snippets."""

import json
import os
import subprocess

MARKUP = "<img src=x onerror=alert(1)>"
AWKWARD = MARKUP + """ it's "so" $HOME `pwd` \\n\\ !! é 😀"""


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def field(page, label):
    return page.get_by_label(label, exact=True)


def reply(page):
    return page.get_by_role("status", name="Reply")


def snippet(page, language):
    return region(page, language).locator("pre").text_content()


def run_curl(page, folder=None):
    environment = os.environ | {"no_proxy": "*"}
    command = ["sh", "-c", snippet(page, "curl")]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)


def run_python(page):
    names = {}
    exec(snippet(page, "Python"), names)
    return names["result"]
