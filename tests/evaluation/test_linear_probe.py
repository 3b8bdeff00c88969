import torch
import torch.nn.functional as F

from kdtool.evaluation import linear_probe


def test_lda_loss_is_close_to_logistic_regression(monkeypatch):
    torch.manual_seed(0)
    labels = torch.arange(4000) % 20
    embeddings = 5 + (torch.randn(20, 32)[labels] / 2 + torch.randn(4000, 32)) @ torch.randn(32, 32)
    losses = []
    for limit in (linear_probe.MAX_LBFGS_LOGITS, 0):
        monkeypatch.setattr(linear_probe, "MAX_LBFGS_LOGITS", limit)
        head, _ = linear_probe.fit_linear_probe(embeddings[:3000], labels[:3000], 20)
        losses.append(F.cross_entropy(head(embeddings[3000:]), labels[3000:]))
    logistic_loss, lda_loss = losses
    assert logistic_loss < 1.2
    assert lda_loss < 1.25 * logistic_loss
