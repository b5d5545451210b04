"""Python threads and forked workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conv_cases import Case, as_reference, limit, random_case, relative_error

import dilconv
from dilconv._runtime.library import native


def test_threads_share_plans_and_a_small_cache(device, request):
    native.reset_jobs(capacity=8)
    request.addfinalizer(native.reset_jobs)
    cases = [*map(random_case, range(5)), Case(64, 48, (20, 20), dilation=2)]
    problems = [(case, case.tensors(device)) for case in cases]

    def step(problem):
        case, (input, weight, grad) = problem
        args = input.detach().requires_grad_(), weight.detach().requires_grad_()
        output = case.ours(*args)
        if case is cases[0]:
            dilconv.release_memory()  # while other threads work in theirs
        return output, *torch.autograd.grad(output, args, grad)

    expected = list(map(step, problems))
    with ThreadPoolExecutor(
        4, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
    ) as pool:
        results = list(pool.map(step, problems * 10))
    torch.testing.assert_close(results, expected * 10, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_data_loader_workers():
    case = Case(16, 16, (40, 40), dilation=2)
    input, weight, _ = case.tensors()
    expected = case.ours(input, weight)  # the parent now has a thread pool and a workspace
    loader = torch.utils.data.DataLoader(
        [1, 2, 3],
        batch_size=None,
        collate_fn=lambda scale: case.ours(scale * input, weight),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    for scale, output in zip((1, 2, 3), loader, strict=True):
        assert relative_error(output, scale * as_reference(expected)) <= limit(torch.float32)
    assert torch.equal(case.ours(input, weight), expected)
