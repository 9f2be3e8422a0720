"""The patient and the eye that a photograph's name gives, such as `17_left`, `17_l1` or `17/OD.jpg`."""

import re

from aptos.images.photographs import without_suffix

EYES = ("left", "right")
EYE_WORDS = {**dict.fromkeys(("left", "os", "le", "l"), "left"), **dict.fromkeys(("right", "od", "re", "r"), "right")}

_SIDE = r"(?P<eye>left|right|od|os|le|re|l|r)(?:[ _-]?eye)?"
_SHOT = r"(?:[ _-]?\d{1,2})?"  # the number of one of several photographs of an eye
_ANY_SIDE = re.compile(r"left|right|(?<![a-z])(?:od|os|le|re|l|r)(?![a-df-z])", re.IGNORECASE)
_SIDE_ALONE = re.compile(rf"{_SIDE}{_SHOT}(?:[ _(-]+[a-z\d]\D*)?", re.IGNORECASE)
# The looser forms need a digit in the patient, or all of `IMG_R_0001`, `IMG_R_0002`, ... would be one patient.
_PATIENT_AND_SIDE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?P<patient>.+?)[ _-]+{_SIDE}{_SHOT}",
        rf"(?P<patient>\D*\d.*?)[ _.-]*(?<![a-z]){_SIDE}{_SHOT}(?:[ _.-]*\(\d+\)|[ _.-]+[a-z].*)?",
        r"(?P<patient>\D*\d.*?)[ _.-]+(?P<eye>left|right|od|os)[ _.-].*",
        rf"{_SIDE}[ _-]+(?P<patient>[a-z]*\d+)",
    )
]
_SET_FOLDER = re.compile(
    r"(?:(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|images?|imgs?|photos?|photographs|fundus|retina|eye|scan|pic(?:ture)?|data|set|raw"
    r"|original|resized|cropped|batch|site|clinic|camera|grade|class|level)[\W_\d]*)+|\.*",
    re.IGNORECASE,
)
_ONLY_SIDE = re.compile(rf"[ _.-]*(?:{_SIDE}(?P<shot>[ _-]?\d)?)?[ _.-]*", re.IGNORECASE)
_NUMBERED_PATIENT = re.compile(r"(?:[a-z]{1,2}|patient|subject)?[ _-]?\d+", re.IGNORECASE)
_OCCASION = re.compile(
    r"(?:visit|day|session|exam|cam)[\W_\d]*|(?:19|20)\d\d(?:[._-]?[0-3]\d){2}|(?:[0-3]\d[._-]?){2}20\d\d",
    re.IGNORECASE,
)


def may_be_patient(folder: str) -> bool:
    """False for the name of a folder such as `train_images` or `left`."""
    return not (_SET_FOLDER.fullmatch(folder) or eye_of_word(folder))


def eye_of_word(word: str) -> str:
    """`left` for `Left`, `L`, `OS` or `left eye`, and likewise `right`; "" for anything else."""
    return EYE_WORDS.get(re.sub(r"[\W_]+", "", word.casefold()).removesuffix("eye"), "")


def _path_parts(id_code: str) -> list[str]:
    return without_suffix(id_code).removeprefix("./").replace("\\", "/").split("/")


def split_name(id_code: str) -> tuple[str, str]:
    """The likely patient as spelled and the eye, such as `("17", "left")`. What the name does not give is "".

    This is enough to keep photographs in one fold. To give them one grade, the name must also be `plain_patient`'s.
    """
    if not _ANY_SIDE.search(id_code):
        return "", ""
    *folders, name = _path_parts(id_code)
    folders = [folder for folder in folders if not _OCCASION.fullmatch(folder)] or folders  # 17/visit1/left
    alone = _SIDE_ALONE.fullmatch(name)
    if alone and folders and may_be_patient(folders[-1]):  # 17/left_1
        return folders[-1], EYE_WORDS[alone["eye"].casefold()]
    for pattern in _PATIENT_AND_SIDE:
        if match := pattern.fullmatch(name):
            # In P17/fundus_left, the folder is the patient.
            by_folder = folders and may_be_patient(folders[-1]) and not may_be_patient(match["patient"])
            return folders[-1] if by_folder else match["patient"], EYE_WORDS[match["eye"].casefold()]
    if folders and (eye := eye_of_word(folders[-1])):
        if len(folders) > 1 and may_be_patient(folders[-2]):  # 17/left/a
            return folders[-2], eye
        return name if name.isdecimal() else "", eye  # left/17
    if folders and (match := _PATIENT_AND_SIDE[0].fullmatch(folders[-1])):  # 17_left/a
        return match["patient"], EYE_WORDS[match["eye"].casefold()]
    return "", EYE_WORDS[alone["eye"].casefold()] if alone else ""


def plain_patient(id_code: str) -> str:
    """The patient, if the name holds nothing but a patient and an eye, and the patient is no date or camera; else "".

    Only a numbered patient may have numbered photographs, as in `17_l1`, and only up to 9. In `img_r1` and
    `clinic1_left_0001`, that number may as well count people.
    """
    patient, name = split_name(id_code)[0], _path_parts(id_code)[-1]
    rest = _ONLY_SIDE.fullmatch(name.removeprefix(patient) if name.startswith(patient) else name.removesuffix(patient))
    if not rest or not may_be_patient(patient) or _OCCASION.fullmatch(patient):
        return ""
    return patient if not rest["shot"] or _NUMBERED_PATIENT.fullmatch(patient) else ""


def other_folders(id_code: str, patient: str) -> list[str]:
    """The folders of a path that name neither its patient nor its eye, such as a clinic's."""
    return [
        name for name in _path_parts(id_code)[:-1] if name.casefold() != patient.casefold() and not eye_of_word(name)
    ]
