"""The token, the loss of contact, and pages of other origins."""

import signal

from aiohttp import web
from playwright.async_api import expect

from tests.browser.scenes import button, chart, chat, headline, press
from tests.harness.processes import unused_port
from tests.harness.waiting import eventually

TOKEN = "correct-horse-battery-staple"
# Headless Chromium shows every tab.
HIDE = """() => {
  Object.defineProperty(document, "hidden", { value: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""
ATTEMPTS = """async (admin) => {
  const read = (path) => fetch(admin + path).then((answer) => answer.text(), () => "blocked");
  const drain = `${admin}/admin/v1/backends/backend-0/drain`;
  await fetch(drain, { method: "POST", mode: "no-cors" }).catch(() => {});
  await fetch(drain, { method: "POST", headers: { "Content-Type": "application/json" } }).catch(() => {});
  const frame = Object.assign(document.createElement("iframe"), { src: admin });
  await new Promise((resolve) => { frame.onload = resolve; document.body.append(frame); });
  return Promise.all(["/admin/v1/status", "/admin/v1/events", "/page/history"].map(read));
}"""


async def test_it_asks_for_the_token_and_keeps_it_out_of_urls(stage, visitor):
    visitor.expected_errors.append("status of 401")
    proxy = await stage.serve(await stage.simulator(), env={"LIFELINE_ADMIN_TOKEN": TOKEN})
    page = await visitor.open(proxy.admin_url)
    field = page.get_by_label("Admin token")
    await expect(field).to_be_focused()
    for typed, complaint in ("wrong", "did not accept that token"), ("令牌", "only ASCII"):
        await field.fill(typed)
        await field.press("Enter")
        await expect(page.locator("form")).to_contain_text(complaint)
    await field.fill(f" {TOKEN} ")
    await field.press("Enter")
    await press(page, "Drain backend-0", confirm="Drain")
    await proxy.await_state("draining")

    await page.reload()
    await expect(button(page, "Undrain backend-0")).to_be_enabled()
    await press(page, "Forget the token")
    await expect(field).to_be_visible()
    assert not [url for url in visitor.urls if TOKEN in url]


async def test_it_says_when_contact_is_lost_and_finds_it_again(stage, visitor):
    visitor.expected_errors.append("net::ERR_")
    engine, port = await stage.simulator(), unused_port()
    proxy = await stage.serve(engine, admin_port=port)
    await chat(proxy)
    page = await visitor.open(proxy.admin_url)
    alarm = page.get_by_role("alert")
    await expect(chart(page, "Traffic")).to_contain_text("1 finished")

    control = proxy.control
    for process in proxy.process, control:  # The connection stays open, so only silence tells.
        process.send_signal(signal.SIGSTOP)
    await expect(alarm).to_contain_text("No contact with Lifeline")
    await expect(page).to_have_title("No contact · Lifeline")
    await expect(button(page, "Drain backend-0")).to_be_disabled()
    for process in control, proxy.process:
        process.send_signal(signal.SIGCONT)
    await expect(alarm).to_be_empty()

    proxy.kill()
    await expect(alarm).to_contain_text("No contact with Lifeline")
    await stage.serve(engine, await stage.simulator(), admin_port=port)
    await expect(headline(page)).to_have_text("Both backends are ready")
    await expect(chart(page, "Traffic")).to_contain_text("0 finished")
    await expect(alarm).to_be_empty()


async def test_a_page_of_another_origin_can_only_link_to_it(stage, visitor, aiohttp_server):
    proxy = await stage.serve(await stage.simulator())

    async def other_page(_):
        return web.Response(text=f'<a href="{proxy.admin_url}/">Status</a>', content_type="text/html")

    app = web.Application()
    app.router.add_get("/", other_page)
    visitor.origins.append(proxy.admin_url)
    visitor.expected_errors += ["CORS policy", "Failed to load resource", "frame-ancestors"]
    page = await visitor.open(f"http://127.0.0.1:{(await aiohttp_server(app)).port}")
    assert await page.evaluate(ATTEMPTS, proxy.admin_url) == ["blocked"] * 3
    await proxy.logged("admin request denied")
    assert await proxy.states() == {"backend-0": "ready"}
    assert await page.frames[1].locator("#page").count() == 0

    await page.get_by_role("link").click()
    await expect(headline(page)).to_have_text("The backend is ready")
    await expect(button(page, "Stream an answer")).to_have_count(0)


async def test_behind_a_prefix_a_hidden_tab_gives_up_its_stream_and_keeps_its_title(
    stage, visitor, aiohttp_server
):
    engine, streams = await stage.simulator(), set()
    proxy = await stage.serve(engine)

    async def forward(request):
        async with stage.http.get(proxy.admin_url + request.path_qs.removeprefix("/lifeline")) as upstream:
            response = web.StreamResponse(status=upstream.status, headers=upstream.headers)
            await response.prepare(request)
            streams.add(id(request))
            try:
                async for data in upstream.content.iter_any():
                    await response.write(data)
            finally:
                streams.discard(id(request))
        return response

    app = web.Application()
    app.router.add_get("/lifeline/{rest:.*}", forward)
    page = await visitor.open(str((await aiohttp_server(app)).make_url("/lifeline/")))
    await expect(page).to_have_title("The backend is ready · Lifeline")
    assert streams
    await page.evaluate(HIDE)
    await eventually(lambda: not streams)
    engine.child.kill()
    await expect(page).to_have_title("No backend is serving · Lifeline")
