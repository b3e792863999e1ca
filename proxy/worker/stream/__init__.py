"""Makes one stream for the client out of the streams of several engines. Each engine's part is a leg."""
