async def assert_never_doubted(proxy, backend="backend-0"):
    history = await proxy.history(backend)
    assert history == ["ready"], history
