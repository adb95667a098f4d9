"""The program or its installation is at fault."""

import re

from ...events import SIGNALS, signal_name
from ...report import Fix
from ..cause import Advice, Cause, Finding, Sign, Weight, from_sign
from ..frames import describe, users_frame
from ..run import Run
from ..wording import during, name_ranks, shorten

# Where the name to install differs from the name to import.
_DISTRIBUTIONS = {
    "cv2": "opencv-python", "PIL": "pillow", "sklearn": "scikit-learn", "skimage": "scikit-image",
    "yaml": "pyyaml", "flash_attn": "flash-attn", "pytorch_lightning": "pytorch-lightning",
    "hydra": "hydra-core", "dotenv": "python-dotenv", "pkg_resources": "setuptools",
}  # fmt: skip
_WELL_KNOWN = {
    "torch", "torchvision", "torchaudio", "numpy", "scipy", "pandas", "matplotlib", "tqdm",
    "transformers", "datasets", "accelerate", "deepspeed", "peft", "trl", "timm", "einops", "wandb",
    "lightning", "omegaconf", "sentencepiece", "safetensors", "bitsandbytes", "triton", "h5py",
    "tensorboard",
}  # fmt: skip
# What the commonest messages mean.
_HINTS = {
    r"Expected all tensors to be on the same device|and weight type \(": (
"Move the input and the "
    "model to the same "
    "device and dtype."
),
    r"shapes cannot be multiplied|must match the size of tensor|is invalid for input of size"
    r"|to have \d+ channels": (
"Print the shapes there: what arrives is not what the layer was "
    "built for."
),
    r"stack expects each tensor to be equal size": (
"Samples differ in size: pad or resize them, "
    "or give the DataLoader a collate_fn."
),
    r"does not require grad and does not have a grad_fn": (
"The loss is cut off from the parameters: look for no_grad, .detach(), .item() or a "
    "wholly frozen model."
),
    r"backward through the graph a second time": (
"A tensor from the last step is being used "
    "again: .detach() it."
),
    r"modified by an inplace operation": (
"torch.autograd.detect_anomaly() shows which operation "
    "changed it."
),
    r"No such file or directory|Permission denied": (
"Check that path from the job's working "
    "directory, on every node."
),
    r"unexpected keyword argument|has no attribute": (
"If the name is a library's, the installed version is not the one that this code was "
    "written for."
),
}  # fmt: skip


def _advise_on_exception(finding: Finding, run: Run) -> Advice:
    error = finding.error
    assert error
    frame = users_frame(error.frames)
    first_line = shorten(error.message.strip().partition("\n")[0], 160).rstrip(".")
    kind = error.kind.rpartition(".")[2]
    advice = Advice(
        f"{name_ranks(finding.ranks, 'the job')} raised "
        f"{kind}{during(finding.phase)}{f': {first_line}' if first_line else ''}."
    )
    hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, error.message)), "")
    if frame:
        inner = error.frames[-1]
        advice.explanation = (
            "" if inner is frame else f"It was raised further in, at {describe(inner)}."
        )
        advice.fixes.append(
            Fix(f"Start at {describe(frame)}, the last line of your own code. {hint}".strip())
        )
    elif error.frames:
        advice.fixes.append(
            Fix(
                "The traceback shows none of your own code, so check the options and the data "
                f"that you pass. {hint}".strip()
            )
        )
    else:
        advice.fixes.append(
            Fix(f"The traceback is missing: look in that process's stderr. {hint}".strip())
        )
    return advice


def _advise_on_crash(finding: Finding, run: Run) -> Advice:
    signal = getattr(finding.event, "signal", None)
    in_worker = "worker" in finding.message
    who = "a DataLoader worker" if in_worker else name_ranks(finding.ranks)
    advice = Advice(
        f"{who} crashed in native "
        f"code{f' ({signal_name(signal)})' if signal else ''}{during(finding.phase)}.",
        fixes=[
            Fix("Run again with PYTHONFAULTHANDLER=1, which prints the Python line that called it.")
        ],
    )
    if finding.error and finding.error.frames and not finding.error.kind.endswith("Error"):
        advice.fixes = [Fix(f"Start at {describe(finding.error.frames[-1])}.")]
    if in_worker:
        advice.fixes.insert(
            0,
            run.settings.fix(
                "Load data in the main process, to see which sample or library does it",
                {"workers": 0},
            ),
        )
    elif signal == SIGNALS["SIGILL"]:
        advice.fixes.append(
            Fix("A library was built for a newer CPU than this one: rebuild it on this machine.")
        )
    elif signal == SIGNALS["SIGBUS"]:
        advice.fixes.append(
            Fix(
                "SIGBUS means that a mapped file had no room or shrank: check df -h /dev/shm, and "
                "whether a mapped checkpoint was overwritten."
            )
        )
    else:
        advice.fixes.append(Fix("Rebuild compiled extensions against the installed torch."))
    return advice


def _review_crash(finding: Finding, run: Run) -> Finding:
    finding.likely = finding.weight < Weight.DEATH
    return finding


def _advise_on_arguments(finding: Finding, run: Run) -> Advice:
    if "--local-rank" in finding.message or "--local_rank" in finding.message:
        return Advice(
            "the launcher passes a local rank as an argument, and the script does not accept it.",
            "torch 2's torch.distributed.launch spells it --local-rank; earlier ones and "
            "DeepSpeed, --local_rank.",
            [
                Fix(
                    'Accept both: add_argument("--local-rank", "--local_rank", type=int). Or use '
                    "torchrun, and read LOCAL_RANK from the environment."
                )
            ],
        )
    advice = from_sign(
        "the command line or configuration was rejected.",
        "Correct what the message names; the script's --help lists what it accepts.",
    )(finding, run)
    advice.summary = shorten(advice.summary, 240)
    return advice


def _advise_on_dependency(finding: Finding, run: Run) -> Advice:
    module = finding.group("module")
    if not module:
        return from_sign(
            "something that the job needs is not installed.",
            "Install what the message names, in the job's own environment.",
        )(finding, run)
    top = module.partition(".")[0]
    advice = Advice(
        f"Python cannot find the module {module}.",
        confirm='python -c "import sys; print(sys.executable)"',
    )
    if top != module:
        advice.fixes.append(
            Fix(
                f"{top} is there, but this version of it has no {module}: install the version "
                "that the project names."
            )
        )
    elif top in _DISTRIBUTIONS or top in _WELL_KNOWN:
        advice.fixes.append(
            Fix(
                "Activate the right environment, or install it there.",
                f"python -m pip install {_DISTRIBUTIONS.get(top, top)}",
            )
        )
    else:
        # A guessed name could install a stranger's package.
        advice.fixes.append(
            Fix(
                f"If {top} is the project's own, run from its root or add that to PYTHONPATH. If "
                "not, install the project's requirements."
            )
        )
    return advice


_STALE = "After a failed build, clear ~/.cache/torch_extensions."
_TOOLKIT = (
    "Install the CUDA toolkit of the version in torch.version.cuda, and point CUDA_HOME at it."
)
CAUSES = [
    Cause(
        "extension-build",
        from_sign(
            "a C++ or CUDA extension could not be compiled.",
            "Fix the compiler's first error above, or install a wheel built for this torch. "
            f"{_STALE}",
        ),
        phase="startup",
        signs=[
            Sign(
                r"Installed CUDA version (?P<toolkit>[\d.]+) does not match the version torch was"
                r" compiled with (?P<torch>[\d.]+?),? unable to compile",
                "the CUDA toolkit is {toolkit}, and torch was built with {torch}.",
                "Install toolkit {torch} and point CUDA_HOME at it, or install a torch built for "
                "{toolkit}.",
            ),
            Sign(
                r"detected CUDA version \((?P<toolkit>[\d.]+)\) mismatches",
                "the CUDA toolkit ({toolkit}) is not the one that torch was built with.",
                _TOOLKIT,
            ),
            Sign(
                r"CUDA_HOME (?:environment variable is not set|does not exist)"
                r"|No such file or directory: '[^']*nvcc'|nvcc: not found",
                "there is no CUDA compiler to build an extension with.",
                _TOOLKIT,
                often_handled=True,
            ),
            Sign(
                r"Ninja is required to load",
                "ninja is needed to build an extension.",
                "Install ninja, and put the environment's bin folder on PATH.",
            ),
            Sign(
                r"ld: cannot find -l(?P<library>\w+)",
                "the linker cannot find lib{library} for an extension.",
                f"Add the folder that holds lib{{library}}.so to LIBRARY_PATH. {_STALE}",
            ),
            Sign(
                r"fatal error: (?P<header>[\w/.-]+\.h): No such file",
                "the compiler cannot find {header} for an extension.",
                f"Install the development package that has {{header}}. {_STALE}",
            ),
            Sign(
                r"Unsupported gpu architecture '(?P<arch>\w+)'",
                "the CUDA toolkit does not know this GPU ({arch}).",
                "Install a toolkit that does, or set TORCH_CUDA_ARCH_LIST.",
            ),
            Sign(
                r"unsupported GNU version",
                "the C++ compiler is too new for this CUDA toolkit.",
                "Point CC and CXX at an older gcc.",
            ),
            Sign(
                r"Failed to find C compiler|InvalidCxxCompiler",
                "there is no compiler for torch.compile or Triton.",
                "Install gcc and g++, or set CC and CXX.",
            ),
            Sign(
                r"Error building extension|Error compiling objects for extension"
                r"|ninja: build stopped|Unable to JIT load the"
                r"|CppCompileError|nvcc fatal"
            ),
            Sign(
                r"Command '\['(?:ninja|[\w/.-]*(?:gcc|g\+\+|c\+\+|nvcc))'|'which', 'c\+\+'",
                often_handled=True,
            ),
            Sign(r"torch_extensions\S+\.so: cannot open shared object"),
            Sign(
                r"object has no attribute 'ds_opt_ada",
                weight=Weight.SYMPTOM,
                likely=True,
                often_handled=True,
            ),
        ],
    ),
    Cause(
        "bad-arguments",
        _advise_on_arguments,
        phase="startup",
        signs=[
            Sign(
                r"(?:^|[^\s:](?<!conda): )error: (?P<what>(?:unrecognized arguments"
                r"|the following arguments are required|argument [\w/-]+: |ambiguous option"
                r"|one of the arguments).{0,300})",
                "the command line was rejected: {what}",
                ends_process=True,
            ),
            Sign(
                r"not used by the HfArgumentParser: (?P<what>.{1,200})",
                "the script does not know these arguments: {what}",
            ),
            Sign(
                r"(?P<flag>--[\w-]+)(?:=\S*)?: command not found",
                "the shell took {flag} for a command, so the line before it does not continue.",
                "End the line before with a backslash, with no space, comment or blank line after "
                "it.",
                Weight.DECISIVE,
            ),
            Sign(
                r"can't open file '(?P<path>[^']+)': \[Errno 2\]",
                "there is no script at {path}.",
                "Correct the path, or change to the project's folder first.",
            ),
            Sign(
                r"Could not override '|Cannot find primary config"
                r"|Key '\S+' (?:is )?not in (?:struct|')|Missing mandatory value"
                r"|Error parsing override|: Could not find '\S+'$|LexerNoViableAlt"
            ),
            Sign(
                r"FATAL Flags parsing error|Error: "
                r"(?:No such option|Missing (?:option|argument)|Invalid value for"
                r"|Got unexpected extra)|Could not consume arg"
            ),
            Sign(
                r"error: (?:Parser key|Validation failed|Unrecognized arguments)"
                r"|Unrecognized options|Some keys are not used by the HfArg"
            ),
            Sign(
                r"Check batch related parameters|DeepSpeed config values that mismatch"
                r"|Non-existent (?:config )?key: |argparse\.Argument(?:Type)?Error"
            ),
            Sign(
                r"^(?:Value|Assertion)Error: ",
                within=r"(?:training_args\.py __post_init__|arguments\.py validate_args) .*$",
                likely=True,
                often_handled=True,
            ),
        ],
    ),
    Cause(
        "missing-dependency",
        _advise_on_dependency,
        phase="startup",
        signs=[
            Sign(r"No module named '?(?P<module>[\w.]+)", often_handled=True),
            Sign(
                r"python[\d.]*: (?:No module named (?P<module>[\w.]+)"
                r"|Error while finding module specification)"
            ),
            Sign(
                r"(?P<library>[\w.+-]+\.so[\w.]*): undefined symbol",
                "{library} was built for another version of torch or CUDA.",
                "Reinstall the package that it belongs to, built for the installed torch (pip "
                "install --no-build-isolation --no-cache-dir --force-reinstall --no-deps).",
                often_handled=True,
            ),
            Sign(
                r"(?P<library>[\w.+-]+\.so[\w.]*): cannot open shared object file",
                "the library {library} is not installed, or not on the search path.",
                "Install it, or add its folder to LD_LIBRARY_PATH.",
                often_handled=True,
            ),
            Sign(
                r"cannot import name '(?P<name>\w+)' from '(?P<package>[\w.]+)'",
                "the installed {package} has no {name}.",
                "Install the version of it that the project names.",
                often_handled=True,
            ),
            Sign(
                r"operator torchvision::nms does not exist|Couldn't load custom C\+\+ ops",
                "torchvision was built for another torch.",
                "Install the two together, as a matching pair.",
                often_handled=True,
            ),
            Sign(
                r"^(?:[\w.]+\.)?(?:ImportError|ModuleNotFoundError|PackageNotFoundError"
                r"|DistributionNotFound)\b",
                often_handled=True,
            ),
            Sign(
                r"numpy\.dtype size changed|Numpy is not available|`np\.\w+` was removed"
                r"|module 'numpy' has no attribute",
                "the installed NumPy is not the one that this code was built for.",
                "Install the NumPy version that the project names.",
                often_handled=True,
            ),
            Sign(
                r"(?i)(?:please|need to|must) (?:first )?install|is not installed"
                r"|requires \S+ to be installed",
                likely=True,
                often_handled=True,
            ),
            Sign(r"error while loading shared libraries"),
            Sign(
                r"\b(?P<program>python[\d.]*|torchrun|deepspeed|accelerate|mpirun|[\w-]+-(?:cli"
                r"|train)): (?:command not found|No such file or directory)",
                "{program} is not on the job's PATH.",
                "Activate the environment inside the job's script, before that line.",
            ),
        ],
    ),
    Cause(
        "native-crash",
        _advise_on_crash,
        signs=[
            Sign(
                r"Unexpected (?:segmentation fault"
                r"|floating-point exception) encountered in worker"
                r"|killed by signal: (?:Segmentation|Floating|Illegal)",
                weight=Weight.DEATH,
            ),
            Sign(
                r"Fatal Python error: (?:Segmentation fault|Illegal instruction|Floating)"
                r"|Caught signal 11 |Windows fatal exception: access",
                weight=Weight.DEATH,
            ),
            Sign(
                r"free\(\): (?:invalid|double|corrupted)|double free or corruption"
                r"|corrupted (?:size vs|double-linked)|munmap_chunk\(\): invalid"
                r"|malloc\w*\(\): (?:invalid|corrupted|unaligned|memory)|stack smashing detected",
                weight=Weight.DEATH,
            ),
            Sign(r"(?:exit ?code|exit status):? (?:3221225477|-1073741819)", weight=Weight.DEATH),
            Sign(
                r"killed by signal: Aborted|Fatal Python error: (?:Aborted|Bus error)",
                weight=Weight.SYMPTOM,
            ),
        ],
        signals={
            **{
                SIGNALS[name]: Weight.DEATH
                for name in ("SIGSEGV", "SIGILL", "SIGFPE", "SIGBUS", "SIGTRAP")
            },
            SIGNALS["SIGABRT"]: Weight.SYMPTOM,
        },
        review=_review_crash,
    ),
    Cause("user-exception", _advise_on_exception),
]
