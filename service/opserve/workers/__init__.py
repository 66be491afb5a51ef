"""Worker processes, and the gateway's side of them: queues, supervision and the books.

`inside` runs in a worker, and `cluster` partly in Ray's actors. `messages`, `frames` and `segments`
are shared, and the rest runs in the gateway's event loop.
"""
