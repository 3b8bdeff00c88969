from tests.methods.support import BATCH_SIZE, assert_loss_close, build_method, dot, normalize_vector


def test_loss_matches_formula(step):
    def compute_gram_matrix(features):
        rows = features.flatten(1).tolist()
        return [normalize_vector([dot(a, b) for b in rows]) for a in rows]

    student_gram, teacher_gram = (
        compute_gram_matrix(step.student["features"]),
        compute_gram_matrix(step.teacher["features"]),
    )
    expected = (
        sum(
            (student_gram[i][j] - teacher_gram[i][j]) ** 2
            for i in range(BATCH_SIZE)
            for j in range(BATCH_SIZE)
        )
        / BATCH_SIZE**2
    )
    assert_loss_close(build_method("sp")(step)["similarity"], expected)
