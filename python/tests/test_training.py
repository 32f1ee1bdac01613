"""PyTorch's parallel wrappers, against the same training in one process."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from ranks import run
from torch import Tensor, nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 5))


def batch(step: int) -> Tensor:
    return torch.randn(12, 7, generator=torch.Generator().manual_seed(step))


def train(model: nn.Module, samples: Callable[[int], Tensor] = batch, steps: int = 3) -> nn.Module:
    optimiser = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, foreach=False)
    for step in range(steps):
        optimiser.zero_grad()
        model(samples(step)).square().mean().backward()
        optimiser.step()
    return model


def share(step: int) -> Tensor:
    return batch(step).chunk(dist.get_world_size())[dist.get_rank()]


def weights(model: nn.Module) -> list[Tensor]:
    return [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]


@pytest.mark.parametrize("hook", ["none", "allreduce", "fp16", "PowerSGD"])
def test_ddp(hook: str) -> None:
    def body(_rank: int, _folder: Path) -> None:
        # PowerSGD starts collectives from callbacks, so ranks agree on their order only within one bucket.
        model = DistributedDataParallel(make_model(), bucket_cap_mb=25 if hook == "PowerSGD" else 1e-4)
        if hook == "PowerSGD":
            # At full rank it loses nothing.
            state = powerSGD_hook.PowerSGDState(None, 7, start_powerSGD_iter=2, min_compression_rate=0.1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif hook != "none":
            model.register_comm_hook(
                None, {"allreduce": default_hooks.allreduce_hook}.get(hook, default_hooks.fp16_compress_hook)
            )
        tolerance = 1e-5 if hook in ("none", "allreduce") else 2e-3
        assert_close(weights(train(model, share)), weights(train(make_model())), rtol=0, atol=tolerance)

    run(3, body)


def test_ddp_with_uneven_inputs() -> None:
    def body(rank: int, _folder: Path) -> None:
        model = DistributedDataParallel(make_model())
        with model.join(divide_by_initial_world_size=False):
            train(model, share, steps=1 + 2 * rank)
        alone = train(make_model(), lambda step: batch(step)[6 if step else 0 :])
        assert_close(weights(model), weights(alone))

    run(2, body)


def test_ddp_with_sparse_gradients() -> None:
    def make() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Linear(3, 2))

    def body(_rank: int, _folder: Path) -> None:
        model = train(DistributedDataParallel(make()), lambda step: share(step).abs().mul(4).long())
        assert_close(weights(model), weights(train(make(), lambda step: batch(step).abs().mul(4).long())))

    run(2, body)


def shard(model: nn.Sequential, shape: tuple[int, ...]) -> nn.Sequential:
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in [model[0], model[2], model]:
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_fsdp2(shape: tuple[int, ...]) -> None:
    def body(_rank: int, _folder: Path) -> None:
        assert_close(weights(train(shard(make_model(), shape), share)), weights(train(make_model())))

    run(torch.Size(shape).numel(), body)


def test_dtensor_and_tensor_parallelism() -> None:
    def body(_rank: int, _folder: Path) -> None:
        mesh = init_device_mesh("cpu", (2,))
        left = distribute_tensor(batch(0), mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
        product: Any = left @ distribute_tensor(batch(1).T, mesh, [Shard(0)])
        for placement in [Replicate(), Shard(0), Shard(1)]:
            assert_close(product.redistribute(mesh, [placement]).full_tensor(), batch(0) @ batch(1).T)
        model = parallelize_module(make_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        assert_close(weights(train(model)), weights(train(make_model())))

    run(2, body)


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_a_pipeline(schedule: Any) -> None:
    def body(rank: int, _folder: Path) -> None:
        whole, target = make_model(), batch(1)[:, :5]
        cut = [slice(0, 2), slice(2, 3)][rank]
        part = copy.deepcopy(whole)[cut]
        pipeline = schedule(PipelineStage(part, rank, 2, torch.device("cpu")), 4, nn.functional.mse_loss)
        pipeline.step(batch(0)) if rank == 0 else pipeline.step(target=target)
        nn.functional.mse_loss(whole(batch(0)), target).backward()
        assert_close([weight.grad for weight in weights(part)], [weight.grad for weight in weights(whole[cut])])

    run(2, body)


def test_a_checkpoint_of_three_ranks_loads_on_two(tmp_path: Path) -> None:
    def save(_rank: int, _folder: Path) -> None:
        state = train(shard(make_model(), (3,)), share).state_dict()
        checkpoint.save(state, checkpoint_id=tmp_path / "waited")
        saving: Any = checkpoint.async_save(state, checkpoint_id=tmp_path / "started")
        saving.result()

    def load(_rank: int, _folder: Path) -> None:
        for name in ["waited", "started"]:
            model = shard(make_model(), (2,))
            checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / name)
            assert_close(weights(model), weights(train(make_model())))

    run(3, save)
    run(2, load)
