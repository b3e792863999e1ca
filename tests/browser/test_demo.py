"""A newcomer follows the demo's instructions."""

import re

from playwright.async_api import expect

from proxy.control.page.demo import QUESTION
from tests.browser.scenes import answer, press
from tests.harness.processes import LIFELINE, Proxy
from tests.harness.streams import CHAT
from tests.harness.waiting import eventually


async def test_the_answer_carries_on_through_each_way_of_breaking_its_engine(stage, visitor):
    demo = stage.spawn([*LIFELINE, "demo", "--port", "0", "--admin-port", "0"], Proxy)
    await demo.await_listening()
    page = await visitor.open((await demo.await_output(r"Open (\S+) in a browser"))[1])
    seams = page.locator("mark")

    await press(page, "Stream an answer")
    faults = {"Kill it": "killed", "Crash it with a CUDA error": "crashed", "Freeze it": "frozen"}
    for number, (label, fate) in enumerate(faults.items()):
        await expect(page.locator(".leg").nth(number)).to_have_text(re.compile(r"(\S+\s+){5}"))
        writer = (await page.locator(".demo [role=status]").inner_text()).removesuffix(" is writing")
        await press(page, label)
        await expect(seams.nth(number)).to_have_text(re.compile(f"{writer} {fate} → simulated-. carried on"))
    async with stage.http.post(demo.url + CHAT, json=QUESTION) as response:
        unbroken = (await response.json())["choices"][0]["message"]["content"]

    await expect(page.locator(".demo")).to_contain_text("The answer is whole, through 3 broken engines")
    assert "".join(await page.locator(".leg").all_text_contents()) == unbroken
    assert unbroken.isascii()  # A character that the fonts lack would look like damage.
    await expect(answer(page, "Did users notice?")).to_contain_text(re.compile("^No"))
    await expect(page.locator("#incidents")).to_contain_text(re.compile("stopped making progress.* hung "))
    causes = ["host_oom_kill", "illegal_memory_access"]
    await eventually(lambda: [incident["cause"] for incident in demo.saved_incidents()][:2] == causes)
