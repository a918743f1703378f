"""A real Ray job under `fit`."""

import tempfile

GIB, MIB = 1 << 30, 1 << 20

ACTORS = """
import ray

@ray.remote(num_gpus=0.5, num_cpus=0)
class Holder:
    def hold(self, gib):
        address = ctypes.c_void_p()
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), ctypes.c_size_t(gib << 30)) == 0

ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=sys.argv[1])
ranks = [{"env_vars": {"RANK": rank, "WORLD_SIZE": "2"}} for rank in "01"]
actors = [Holder.options(runtime_env=rank).remote() for rank in ranks]
ray.get([actor.hold.remote(3) for actor in actors])
ray.kill(actors[0])
"""


def test_actors_that_share_a_card_add_up_and_their_end_is_no_failure(fit):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        answer = fit(ACTORS, "--gpu", "h100", arguments=[scratch])
    assert (answer.fit["verdict"], answer.fit["needs_bytes"]) == ("fits", 2 * (3 * GIB + 630 * MIB))
    assert "SIGKILL" not in answer.stderr
