"""What a test server does before it starts, so that its log shows two-batch overlap."""


def log_overlapped_steps():
    """SGLang does not say whether it has split a step."""
    from sglang.srt.batch_overlap import two_batch_overlap

    run = two_batch_overlap.execute_overlapped_operations

    def logged(inputs_arr, **options):
        print(f"A {inputs_arr[0]['forward_batch'].forward_mode.name} step runs in halves", flush=True)
        return run(inputs_arr, **options)

    two_batch_overlap.execute_overlapped_operations = logged
