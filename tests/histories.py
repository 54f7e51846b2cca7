"""Hand-made task histories."""


def entry(scores, source="evaluation rows", measure="accuracy", rows=40, **more):
    """`scores` maps a task to its (before, after). None makes a task that was not measured."""
    task = {"rows": 100, "world_size": 1, "digest": "", "labels_added": [], "replay_rows": 0} | more
    if scores is not None:
        listed = [{"task": j, "rows": rows, "before": pair[0], "after": pair[1]} for j, pair in scores.items()]
        task["retention"] = {"source": source, "measure": measure, "scores": listed}
    return task


def history_of(matrix, **options):
    """The history that a full square matrix leaves, when the rows never change."""
    return [
        entry({j + 1: (matrix[i - 1][j] if i else None, row[j]) for j in range(i + 1)}, **options)
        for i, row in enumerate(matrix)
    ]
