"""Guessing from a metric's name which way is better. Every guess is announced to the user."""

import re

_LOWER = re.compile(
    r"(loss(es)?|errors?|perplexity|entropy)\b|\b(bce|bpb|bpc|brier|ce|cer|cost|distance|ece|eer"
    r"|epe|err|fid|fpr|hausdorff|hd|kl|latency|lpips|mae|mape|mse|nll|ppl|regret|rmse|rmsle|smape"
    r"|time|wer|xent)\b"
)


def lower_is_usually_better(metric: str) -> bool:
    spaced = re.sub(r"\\[A-Za-z]|(?<=[a-z])(?=[A-Z])", " ", metric)  # also \s+ in a pattern
    words = " ".join(re.findall(r"[a-z]+", spaced.lower()))
    if re.search(r"\bneg(ative)?\b", words):  # a negated error rises; a negated likelihood falls
        return "likelihood" in words
    return bool(_LOWER.search(words))
