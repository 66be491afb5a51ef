import httpx
from playwright.sync_api import expect

from console.pages import field


def test_the_api_page_shows_the_whole_document(page, url):
    document = httpx.get(f"{url}/openapi.json", trust_env=False).json()
    routes = [path for path, methods in document["paths"].items() for _ in methods]
    names = [*routes, *document["components"]["schemas"]]
    page.goto(f"{url}/docs")
    expect(page.locator("summary code")).to_have_count(len(names))
    assert sorted(page.locator("summary code").all_text_contents()) == sorted(names)
    page.locator("details").evaluate_all("(all) => all.forEach((each) => (each.open = true))")
    expect(page.locator("details > div:empty")).to_have_count(0)


def test_the_api_page_is_searched_and_its_types_are_linked(page, url):
    page.goto(f"{url}/docs")
    field(page, "Search routes and types").fill("post /v1/ops/{op}/forward")
    page.locator("summary").click()
    inputs = page.get_by_role("row", name="inputs required")
    inputs.get_by_role("link", name="SparseTensor").click()
    expect(page.locator("#type-SparseTensor").get_by_role("row", name="indptr")).to_be_in_viewport()


def test_every_view_fits_a_phone(page, url):
    httpx.post(f"{url}/v1/ops/sin/forward", json={"inputs": [0]}, trust_env=False)  # for a plot
    page.set_viewport_size({"width": 360, "height": 740})
    for address, last in (
        ("#/server", "--max-queue"),
        ("#/operators/_contrib_interleaved_matmul_encdec_valatt", "Suggest inputs"),
        ("#/models/deep", "Fit"),
        ("#/latency", "Median"),
        ("docs", "/v1/batch"),
    ):
        page.goto(f"{url}/{address}")
        expect(page.get_by_text(last, exact=True).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address


def test_colours_follow_the_system(page, url):
    page.goto(url)
    for scheme, background in ("light", "rgb(245, 246, 249)"), ("dark", "rgb(15, 18, 25)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)
