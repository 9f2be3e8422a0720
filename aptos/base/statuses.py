"""The `status` of a photograph in a scores file. Any status that is not listed here says why it was not graded."""

OK = "ok"
# The statuses of photographs that are graded, although they are not what a model was made for.
FLAGS = {
    "grey_scale": "is grey-scale",
    "filtered": "has been through Ben Graham's filter; use the original, or a model that was trained on filtered ones",
    "no_retina": "does not look like a retina",
    "several_retinas": "shows several retinas, or one in pieces",
    "wide_field": "looks like a wide-field laser scan, not a colour photograph",
    "cut_off": "is black from some row on, as if it had been copied only in part",
    "off_scale": "has a score far outside the scale",
    "one_eye_ungraded": "is a patient of whom only one eye could be graded",
    "poor_quality": "is too blurred, dark, hazy or noisy to grade; take it again",
}
LEARNABLE = ("filtered", "grey_scale", "wide_field")  # a model that was trained on such photographs takes them as ok
GRADED = (OK, *FLAGS)  # the statuses of a grade that the model gave, unlike a fallback
