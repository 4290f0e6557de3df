"""Lower kernels with fewer reference counts than Numba emits.

Numba counts a reference for every temporary variable, and for every array in a tuple, and leaves it to LLVM to remove
the pairs that cancel. A caller keeps its arguments alive until the call returns, so the arguments, their fields and
views, and tuples of those need no count of their own. They are borrowed.
"""

from collections.abc import Mapping

from numba import types

from .numba_internals import Lower, numba_ir, register_pass, typed_passes


def _is_basic_index(index_type: types.Type) -> bool:
    """Return whether indexing an array by `index_type` makes a view or a scalar, as opposed to a copy."""
    index_types = index_type if isinstance(index_type, types.BaseTuple) else [index_type]
    return all(isinstance(numba_type, (types.Integer, types.SliceType)) for numba_type in index_types)


def _list_owners(value: object, variable_types: Mapping[str, types.Type]) -> list[numba_ir.Var] | None:
    """Return the variables whose memory the IR expression `value` refers to, or None if it may allocate memory."""
    match value:
        case numba_ir.Arg():
            return []
        case numba_ir.Var():
            return [value]
        case numba_ir.Expr(op="build_tuple"):
            return list(value.items)
        case numba_ir.Expr(op="call") if isinstance(variable_types[value.func.name], types.NamedTupleClass):
            return list(value.list_vars())
        case numba_ir.Expr(op="getattr" | "exhaust_iter" | "getitem" | "static_getitem") if isinstance(
            variable_types[value.value.name], types.BaseTuple
        ):
            return [value.value]
        case numba_ir.Expr(op="getitem" | "static_getitem") if isinstance(
            variable_types[value.value.name], types.Array
        ):
            index = value.index if value.op == "getitem" else value.index_var
            return [value.value] if index and _is_basic_index(variable_types[index.name]) else None
    return None


class _KernelLowering(Lower):
    """Numba's lowering, without reference counts for borrowed variables."""

    def init(self) -> None:
        """Find the variables that own a reference: those of which any definition is not borrowed."""
        super().init()
        self._owning_names: set[str] = set()
        if not self.context.enable_nrt:
            return
        variable_types, models = self.fndesc.typemap, self.context.data_model_manager
        definitions = [
            (assignment.target.name, _list_owners(assignment.value, variable_types))
            for block in self.blocks.values()
            for assignment in block.find_insts(numba_ir.Assign)
            if models[variable_types[assignment.target.name]].contains_nrt_meminfo()
        ]
        while names := {
            name
            for name, owners in definitions
            if name not in self._owning_names
            and (owners is None or any(owner.name in self._owning_names for owner in owners))
        }:
            self._owning_names |= names
        self._borrowed_names = {name for name, _ in definitions} - self._owning_names

    def lower_inst(self, instruction: numba_ir.Inst) -> None:
        """Emit `instruction`, with reference counting disabled if it assigns a borrowed variable."""
        is_assignment = isinstance(instruction, numba_ir.Assign)
        if self.context.enable_nrt and is_assignment and instruction.target.name in self._borrowed_names:
            self.context.enable_nrt = False  # The context is a copy that belongs to this function.
            super().lower_inst(instruction)
            self.context.enable_nrt = True
        else:
            super().lower_inst(instruction)

    def delvar(self, name: str) -> None:
        """Emit the release of the dead variable `name`, if it owns a reference."""
        if name in self._owning_names:
            super().delvar(name)


@register_pass(mutates_CFG=True, analysis_only=False)
class KernelLoweringPass(typed_passes.NativeLowering):
    """The compiler pass that runs `_KernelLowering`."""

    _name = __name__
    lowering_class = _KernelLowering
