"""MPICH and Open MPI as the system has them, started by srun and by their own mpirun."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from shell import kill_daemons, run, sh, wait_until

SOURCES = Path(__file__).parent / "mpi"
OWN_TYPE = {"mpich": "pmi2", "openmpi": "pmix"}


@pytest.fixture(scope="module", autouse=True)
def one_host():
    with pytest.MonkeyPatch.context() as patch:
        # Over TCP within one host, Debian's MPICH sometimes hangs after its work is done.
        patch.setenv("UCX_TLS", "posix,self")
        patch.setenv("OMPI_MCA_btl_tcp_if_include", "lo")
        patch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")
        patch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
        patch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
        yield


@pytest.fixture(scope="module", params=OWN_TYPE)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def world(library, tmp_path_factory):
    program = tmp_path_factory.mktemp(library) / "world"
    sh(f"mpicc.{library} -o {program} {SOURCES}/world.c")
    return program


def report(size, node=None):
    return f"size {size} sum {size * (size - 1) // 2} node {node or ''}"


def test_its_own_type_makes_one_world(library, world):
    assert sh(f"srun --mpi={OWN_TYPE[library]} -N3 --ntasks-per-node=2 {world}") == report(6, 2)


@pytest.mark.parametrize(
    ("shape", "size", "node"),
    [("-n1", 1, 1), ("-N1 -n3", 3, 3), ("-N2 -n6 -m cyclic", 6, 4), ("-N1 -n2 : -N2 -n2", 4, 2)],
)
def test_with_no_type_it_is_one_world(world, shape, size, node):
    assert sh(f"srun {shape} {world}") == report(size, node)


def test_a_task_runs_one_program_after_another(library, world):
    # MPICH shuts its PMI socket down when it ends.
    shape, size = ("-n1", 1) if library == "mpich" else ("-N2 --ntasks-per-node=1", 2)
    assert sh(f"srun {shape} sh -ec '{world}; {world}'").splitlines() == [report(size, 1)] * 2


def test_a_lone_task_runs_programs_as_it_likes(world):
    driver = f"import subprocess; subprocess.run(['{world}', 'abort', '0']); subprocess.run('{world} & {world}; wait', shell=True)"
    assert sh(f'srun -n1 python -c "{driver}"').splitlines() == [report(1, 1)] * 2


def test_a_pbs_script_runs_a_program_alone(world):
    sh(f"qsub -V -W block=true -o out -e err -- {world} || cat err >&2")
    assert sh("cat out") == report(1, 1)


@pytest.mark.parametrize(
    ("deed", "cause"),
    [("abort", "rank 3 aborted with code 7"), ("crash", "rank 3 ended without calling MPI_Finalize")],
)
def test_a_failing_rank_ends_the_step(world, deed, cause):
    ran = run(f"srun -N2 --ntasks-per-node=2 {world} {deed} 3")
    assert ran.returncode != 0 and cause in ran.stderr and "size" not in ran.stdout, ran


@pytest.mark.parametrize("absent", ["SLURM_PROCID = 3", "SLURM_NODEID = 0", "SLURM_NODEID = 1"])
def test_ranks_that_never_come_end_the_step(world, absent):
    ran = run(f"srun -N2 --ntasks-per-node=2 sh -c '[ ${absent} ] || exec {world}'")
    assert ran.returncode != 0 and "wait for" in ran.stderr, ran


def test_a_world_outlives_the_daemons(world):
    with subprocess.Popen(["srun", "-N2", "-n2", world, "wait", "1"], stdout=subprocess.PIPE, text=True) as step:
        wait_until("the ranks to start", Path("waiting").exists)
        kill_daemons("nats", "gateway", "scheduler", "node")
        Path("go").touch()
        assert (step.communicate()[0].strip(), step.returncode) == (report(2, 1), 0)


def test_mpirun_fills_a_slurm_job(library, world):
    sh(f"sbatch -W -N2 --ntasks-per-node=2 -o out -e err --wrap 'mpirun.{library} {world}' || cat err >&2")
    assert Path("out").read_text().startswith(report(4))
    assert sh(f"salloc -Q -N2 --ntasks-per-node=2 mpirun.{library} -n 3 {world}").startswith(report(3))


def test_mpirun_inside_a_step_makes_its_own_world(library, world):
    assert sh(f"salloc -Q -N1 -n2 srun -E -n1 mpirun.{library} -n 2 {world}").startswith(report(2))


@pytest.mark.parametrize("options", ["", "-n 4 -machinefile $PBS_NODEFILE"])
def test_mpirun_fills_a_pbs_job(library, world, options):
    Path("job").write_text(
        f"#PBS -l select=2:ncpus=2:mpiprocs=2 -l place=scatter\nmpirun.{library} {options} {world}\n"
    )
    sh("qsub -V -W block=true -o out -e err job || cat err >&2")
    assert Path("out").read_text().startswith(report(4))


def test_the_second_version_of_pmi():
    sh(f"cc -o pmi2 {SOURCES}/pmi2.c -lpmi2")
    lines = sorted(sh("srun --mpi=pmi2 -N2 --ntasks-per-node=2 ./pmi2").splitlines())
    expected = [f"{n} (vector,(0,2,2)) a;b={(n + 1) % 4} r{n // 2 * 2} r{(n - 1) % 4} r{(n + 1) % 4}" for n in range(4)]
    assert lines == expected


def test_pmix_is_listed():
    assert {"none", "pmi2", "pmix"} <= set(sh("srun --mpi=list").split())


def test_ranks_fetch_each_others_addresses_on_demand(world, monkeypatch):
    monkeypatch.setitem(os.environ, "OMPI_MCA_pmix_base_collect_data", "0")
    assert sh(f"srun -N3 -n3 {world}") == report(3, 1)
    # With no fence at the start, a node may be asked before its own ranks have begun.
    monkeypatch.setitem(os.environ, "OMPI_MCA_pmix_base_async_modex", "1")
    assert sh(f"srun -N3 -n3 sh -c 'sleep 0.$((SLURM_PROCID * 3)); exec {world}'") == report(3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["mpich=5.0.2", "openmpi=5.0.11"])
def test_recent_libraries_with_mpi4py(package):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba fetches these")
    prefix = Path(os.environ["MUSTER_CACHE"], package.replace("=", "-"))
    if not (prefix / "bin/python").exists():
        subprocess.run(["micromamba", "create", "-qyp", prefix, "-c", "conda-forge", package, "mpi4py=4.1"], check=True)
    Path("sum.py").write_text("from mpi4py.MPI import COMM_WORLD as all\nprint(all.allreduce(all.rank + 1))\n")
    program, shape = f"{prefix}/bin/python sum.py", "-N2 --ntasks-per-node=2"
    assert sh(f"srun {shape} {program}").split() == ["10"] * 4
    assert sh(f"srun -n1 sh -ec '{program}; {program}'").split() == ["1"] * 2
    assert sh(f"salloc -Q {shape} {prefix}/bin/mpirun {program}").replace("\n", "") == "10" * 4
