from serve_app.engine.block_pool import BlockPool


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = BlockPool(4)
    for digests in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks, _ = pool.acquire(2)
        for block, digest in zip(blocks, digests, strict=True):
            pool.publish(block, digest)
        pool.release(blocks)
    pool.release(pool.acquire(1).blocks)
    assert pool.acquire(2, [b"b1", b"b2"]).num_reused == 2
    assert pool.acquire(2, [b"a1", b"a2"]).num_reused == 1


def test_a_shared_block_counts_once_and_a_refusal_takes_nothing():
    pool = BlockPool(3)
    [shared, _] = pool.acquire(2).blocks
    pool.publish(shared, b"a")
    assert (pool.acquire(3, [b"a"]), pool.held) == (None, 2)
    assert (pool.acquire(2, [b"a"]).blocks[0], pool.held) == (shared, 3)
