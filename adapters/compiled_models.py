"""Compiles a model ahead of time into a file that can be shipped."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from mortise.adapters import delegation, opening
from mortise.adapters.examples import Example, run_examples
from mortise.adapters.metadata import NodeArg
from mortise.adapters.options import SessionOptions
from mortise.adapters.shapes import declared_shape
from mortise.adapters.stock_options import is_opaque, own_options
from mortise.compiler import cache
from mortise.compiler.errors import Fail, InvalidArgument, Unsupported
from mortise.providers import Provider, registry
from mortise.providers.simd.cross import CrossProvider, RecordingProvider, Result
from mortise.providers.simd.native.target import NAMED_TARGETS
from mortise.providers.storable import NotStorable
from mortise.runtime.loading.source import Source
from mortise.runtime.stored import file
from mortise.runtime.stored.pickling import Pickled, pickled

NATIVE = "native"


def compile_model(
    model: Source,
    output: str | os.PathLike[str],
    *examples: Example,
    targets: Sequence[str] = (NATIVE,),
    sess_options: SessionOptions | None = None,
    providers: opening.Providers | None = None,
) -> None:
    """Write the session that these arguments would open, compiled for the examples' sizes.

    The examples are those of `InferenceSession.warm_up`. `targets` names the CPUs for Simd, which
    need not be this machine's. A session uses the file if `session.compiled_model` names it.
    """
    path, options = Path(output), own_options(sess_options)
    names = _checked(targets)
    if reason := delegation.reason_in_options(options, {}):
        raise Unsupported(f"the model cannot be compiled: {reason}")
    if is_opaque(sess_options):
        raise InvalidArgument("sess_options has to be a mortise.SessionOptions")
    if path.is_dir() or (path.is_file() and not file.is_compiled_model(path)):
        raise InvalidArgument(f"{str(path)!r} is there and is no compiled model, so it is kept")
    chosen = opening.providers_for(options, opening.requests_of(providers, None))
    if names != [NATIVE] and registry.SIMD not in (provider.name for provider in chosen):
        raise InvalidArgument(f"targets are for {registry.SIMD}, which the session does not have")
    build = partial(_compiled, model, options, examples)

    results: list[Result] = []
    origin, native = build(_with_simd(chosen, partial(RecordingProvider, results=results)))
    first = [native] * (NATIVE in names)
    del native

    def sessions() -> Iterator[Pickled]:
        while first:
            yield first.pop()
        for name in names[NATIVE in names :]:
            cross = partial(CrossProvider, target=name, results=results)
            again, session = build(_with_simd(chosen, cross))
            if again != origin:
                raise Fail("the model changed while it was compiled")
            yield session

    try:
        with cache.replacing(path, 0o644) as stream:
            file.write(stream, origin, sessions())
    except OSError as error:
        raise Fail(f"cannot write {str(path)!r}: {error.strerror}") from None


def _checked(targets: Sequence[str]) -> list[str]:
    """In the order in which a session tries them: the most demanding first."""
    known = [NATIVE, *sorted(NAMED_TARGETS, key=lambda name: -len(NAMED_TARGETS[name].features))]
    if isinstance(targets, str) or not targets or not set(targets) <= set(known):
        raise InvalidArgument(f"targets is a list of any of {sorted(known)}, unlike {targets!r}")
    return [name for name in known if name in targets]


def _with_simd(
    providers: Sequence[Provider], simd: Callable[[Provider], Provider]
) -> list[Provider]:
    return [simd(x) if x.name == registry.SIMD else x for x in providers]


def _compiled(
    model: Source, options: SessionOptions, examples: Sequence[Example], providers: list[Provider]
) -> tuple[file.Origin, Pickled]:
    opener = opening.Opener(model, options, providers)
    opener.store.prepare(for_cache=False)
    session, shapes = opener.loaded()
    try:
        if (recipe := opener.store.recipe) is None:
            raise NotStorable(opener.store.obstacle)
        declared = [NodeArg(name, str(t), declared_shape(t)) for name, t in session.inputs.items()]
        moves = None
        while moves != session.recovery.moves:  # Nodes that have moved are compiled anew.
            moves = session.recovery.moves
            run_examples(partial(session.run, None), declared, examples, session.overridable)
        if session.recovery.has_met_a_fault:
            raise NotStorable("a provider has failed")
        for name in session.outputs:
            shapes.of(name)
        return recipe.origin(), pickled((session, shapes), providers)
    except NotStorable as reason:
        raise Unsupported(f"the session cannot be stored, since {reason}") from None
