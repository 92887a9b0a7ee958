"""Every launcher, as a row. The first row that matches gives all of a process's fields."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rmm_ext._placement.launchers import ray_worker, schedulers

# A variable's name, or a function for what is not a plain variable. The first with a value wins.
Numbers = tuple[str | Callable[[], int | None], ...]


@dataclass(frozen=True)
class Launcher:
    name: str
    # The row matches when all of `signs` hold (a variable is set) and none of `unless` is set.
    signs: tuple[str | Callable[[], bool], ...] = ()
    unless: tuple[str, ...] = ()
    rank: Numbers = ()
    world_size: Numbers = ()
    local_rank: Numbers = ()
    local_world_size: Numbers = ()
    node_count: Numbers = ()
    # The device index, where the launcher chooses it.
    device: Numbers = ()
    # Whether it can give each task a set of GPUs of its own, and how many the node's tasks have.
    binds_gpus: bool = False
    gpus_on_node: Numbers = ()
    # Whether its processes form MPI_COMM_WORLD.
    mpi: bool = False
    # The only MPI library that can start under it, as mpi4py names it.
    mpi_vendor: str | None = None
    # Variables that together tell this launch from others.
    job_id: tuple[str, ...] = ()
    # Where rank 0 runs, by the scheduler's host list.
    first_host: tuple[Callable[[], str | None], ...] = ()


# What an MPI launcher's ranks can learn from the scheduler's job around it.
ALLOCATION_IDS = ("SLURM_JOB_ID", "PBS_JOBID")
_ALLOCATION_HOST = (
    schedulers.first_of_host_list("SLURM_JOB_NODELIST"),
    schedulers.line_of_host_file("PBS_NODEFILE", 0),
)
# The file's first line is the launch node, which runs no rank.
_JSRUN_HOST = (schedulers.line_of_host_file("LSB_DJOB_RANKFILE", 1),)


def _mpi_row(name: str, prefix: str, sign: str, **differences: Any) -> Launcher:
    """For the MPI launchers whose variables differ only in their prefix."""
    row = Launcher(
        name,
        signs=(f"{prefix}_{sign}",),
        rank=(f"{prefix}_RANK",),
        world_size=(f"{prefix}_SIZE",),
        local_rank=(f"{prefix}_LOCAL_RANK",),
        local_world_size=(f"{prefix}_LOCAL_SIZE",),
        mpi=True,
        first_host=_ALLOCATION_HOST,
    )
    return replace(row, **differences)


_TORCHRUN = Launcher(
    "torchrun",
    signs=("LOCAL_RANK", "RANK", "WORLD_SIZE"),
    rank=("RANK",),
    world_size=("WORLD_SIZE",),
    local_rank=("LOCAL_RANK",),
    local_world_size=("LOCAL_WORLD_SIZE",),
)

# Some of torchrun's variables: set by hand, by Lightning, or by Kubeflow for a whole pod.
ENV = replace(_TORCHRUN, name="env", signs=("LOCAL_RANK",))

RAY_ACTOR = Launcher("ray", signs=(ray_worker.is_worker,), device=(ray_worker.assigned_device,))

# The caller gave the ranks, as under torch.multiprocessing.spawn, which sets no variable.
SPAWN = Launcher("spawn")

SINGLE = Launcher(
    "single",
    rank=(lambda: 0,),
    world_size=(lambda: 1,),
    local_rank=(lambda: 0,),
    local_world_size=(lambda: 1,),
)

# Inner launchers come first: a process inherits the variables of those around its own.
LAUNCHERS = (
    replace(
        _TORCHRUN,
        name="ray-train",
        signs=("ACCELERATE_TORCH_DEVICE", "LOCAL_RANK"),
        unless=("TORCHELASTIC_RUN_ID", "LOCAL_SIZE"),
        device=(ray_worker.assigned_device, ray_worker.published_device),
    ),
    RAY_ACTOR,
    replace(
        _TORCHRUN,
        name="deepspeed",
        signs=("LOCAL_RANK", "LOCAL_SIZE"),
        unless=("TORCHELASTIC_RUN_ID",),
        local_world_size=("LOCAL_SIZE",),
    ),
    _TORCHRUN,
    # Over gloo. Over MPI, horovodrun leaves the variables to mpirun.
    _mpi_row(
        "horovod",
        "HOROVOD",
        "RANK",
        mpi=False,
        job_id=("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    ),
    _mpi_row(
        "lsf",
        "JSM_NAMESPACE",
        "RANK",
        binds_gpus=True,
        job_id=("LSB_JOBID", "PMIX_NAMESPACE"),
        first_host=_JSRUN_HOST,
    ),
    _mpi_row(
        "openmpi", "OMPI_COMM_WORLD", "RANK", mpi_vendor="Open MPI", job_id=("PMIX_NAMESPACE",)
    ),
    _mpi_row("mvapich", "MV2_COMM_WORLD", "LOCAL_RANK"),
    _mpi_row("mvapich", "MVP_COMM_WORLD", "LOCAL_RANK"),
    # Flux also sets some variables of MPICH and PALS, so its row must come before theirs.
    Launcher(
        "flux",
        signs=("FLUX_TASK_RANK",),
        rank=("FLUX_TASK_RANK",),
        world_size=("FLUX_JOB_SIZE",),
        local_rank=("FLUX_TASK_LOCAL_ID",),
        node_count=("FLUX_JOB_NNODES",),
        binds_gpus=True,
        mpi=True,
        job_id=("FLUX_JOB_ID",),
    ),
    # Hydra, which Intel MPI uses too.
    Launcher(
        "mpich",
        signs=("MPI_LOCALRANKID",),
        rank=("PMI_RANK", "PMI_ID"),
        world_size=("PMI_SIZE",),
        local_rank=("MPI_LOCALRANKID",),
        local_world_size=("MPI_LOCALNRANKS",),
        mpi=True,
        first_host=_ALLOCATION_HOST,
    ),
    Launcher(
        "pals",
        signs=("PALS_LOCAL_RANKID",),
        rank=("PALS_RANKID",),
        local_rank=("PALS_LOCAL_RANKID",),
        local_world_size=("PALS_LOCAL_SIZE",),
        mpi=True,
        job_id=("PALS_APID",),
        first_host=_ALLOCATION_HOST,
    ),
    Launcher(
        "slurm",
        signs=("SLURM_PROCID", schedulers.in_slurm_step),
        rank=("SLURM_PROCID",),
        world_size=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        local_rank=("SLURM_LOCALID",),
        local_world_size=(schedulers.slurm_tasks_on_node,),
        node_count=("SLURM_STEP_NUM_NODES",),
        binds_gpus=True,
        gpus_on_node=("SLURM_GPUS_ON_NODE",),
        job_id=("SLURM_JOB_ID", "SLURM_STEP_ID"),
        first_host=(schedulers.first_of_host_list("SLURM_STEP_NODELIST"),),
    ),
    # Last, because wrapper scripts export these under the launchers above.
    ENV,
    replace(ENV, signs=("RANK", "WORLD_SIZE"), local_world_size=()),
    SINGLE,
)
