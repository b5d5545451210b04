"""Python threads and forked workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conv_cases import Case, random_case

from dilconv._runtime.library import native


def test_threads_share_plans_and_a_small_cache(device, request):
    native.reset_jobs(capacity=8)
    request.addfinalizer(native.reset_jobs)
    cases = [*map(random_case, range(5)), Case(32, 32, (20, 20), dilation=2)]
    problems = [(case, case.tensors(device, torch.float64)) for case in cases]

    def step(problem):
        case, (input, weight, grad) = problem
        args = input.detach().requires_grad_(), weight.detach().requires_grad_()
        output = case.ours(*args)
        return output, *torch.autograd.grad(output, args, grad)

    expected = list(map(step, problems))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(step, problems * 10)), expected * 10)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_data_loader_workers():
    case = Case(16, 16, (40, 40), dilation=2)
    input, weight, _ = case.tensors(dtype=torch.float64)
    expected = case.ours(input, weight)  # the parent's thread pool is now running
    loader = torch.utils.data.DataLoader(
        [1, 2, 3],
        batch_size=None,
        collate_fn=lambda scale: case.ours(scale * input, weight),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    torch.testing.assert_close(list(loader), [scale * expected for scale in (1, 2, 3)])
