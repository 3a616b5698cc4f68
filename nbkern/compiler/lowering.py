"""Numba's lowering, with the expressions that `typing_rules` gave to compile-time Python."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.analysis import compute_cfg_from_blocks
from numba.cuda.lowering import Lower

from nbkern.compiler.bridge import Staged, emit, from_numba, shape_of, to_numba
from nbkern.compiler.control import start_loop
from nbkern.compiler.tracing import tracing
from nbkern.compiler.typing_rules import Bridged, Loop, TypingRules, advance_loop, getter


def _operands(expr: Any, with_callee: bool) -> list[Any]:
    if expr.op == "call":
        if expr.vararg is not None:
            raise NotImplementedError("a kernel cannot pass *arguments")
        return [expr.func] * with_callee + [*expr.args, *(value for _, value in expr.kws)]
    if expr.op in ("binop", "inplace_binop"):
        return [expr.lhs, expr.rhs]
    if expr.op in ("getitem", "static_getitem"):
        return [expr.value, expr.index if expr.op == "getitem" else expr.index_var]
    return [expr.value]


class BridgeLowering(Lower):
    @property
    def _rules(self) -> TypingRules:
        return self.call_conv.rules

    def emit_environment_object(self) -> None:
        """Only code that calls back into Python needs one."""

    def _compute_def_location(self) -> Any:
        """Numba would parse the source, which fails for some lambdas and warns for a function typed at a prompt."""
        return self.func_ir.loc

    def pre_lower(self) -> None:
        # Only lines are wanted. Describing every variable and its 128 registers is slow.
        self.debuginfo.mark_variable = lambda *args, **kwargs: None
        self.debuginfo._di_subroutine_type = lambda *args, **kwargs: self.module.add_debug_info(
            "DISubroutineType", {"types": self.module.add_metadata([])}
        )
        self._exits: dict[int, ir.Instruction] = {}  # by the label of Numba's block
        self._iterations: list[tuple[int, Loop, ir.Value, Any]] = []
        super().pre_lower()

    def pre_block(self, block: Any) -> None:
        self._label = next(label for label, candidate in self.blocks.items() if candidate is block)
        super().pre_block(block)

    def post_block(self, block: Any) -> None:
        self._exits[self._label] = self.builder.block.terminator
        super().post_block(block)

    def post_lower(self) -> None:
        graph = compute_cfg_from_blocks(self.blocks)
        for label, loop, slot, place in self._iterations:
            body = min(graph.in_loops(label), key=lambda found: len(found.body), default=None)
            if body is not None and self._starts_with(body.header, label):  # else it always breaks at once
                self.builder.debug_metadata = place
                self._add_latch(body, loop, slot)
        super().post_lower()

    def lower_inst(self, inst: Any) -> None:
        is_static = isinstance(inst, numba_ir.staticsetitem_types)
        if (is_static or isinstance(inst, numba_ir.setitem_types)) and isinstance(
            self.typeof(inst.target.name), Staged
        ):
            self.debuginfo.mark_location(self.builder, self.loc.line)
            self._emit(
                operator.setitem, [inst.target, inst.index_var if is_static else inst.index, inst.value], types.none
            )
        else:
            super().lower_inst(inst)

    def lower_assign(self, kind: types.Type, statement: Any) -> ir.Value:
        if isinstance(statement.value, numba_ir.const_types + numba_ir.global_types + numba_ir.freevar_types):
            own = self._rules.resolve_value_type(statement.value.value)
            if isinstance(own, Staged | types.BaseAnonymousTuple) and shape_of(own) is not None:
                return self._constant(own, kind)
        return super().lower_assign(kind, statement)

    def lower_expr(self, kind: types.Type, expr: Any) -> ir.Value:
        typed = self.fndesc.calltypes.get(expr)
        if isinstance(typed, Bridged):
            with_callee = expr.op == "call" and len(typed.args) > len(expr.args) + len(expr.kws)
            return self._emit(typed.function, _operands(expr, with_callee), kind)
        if expr.op in ("getattr", "getiter", "iternext"):
            owner = self.typeof(expr.value.name)
            if isinstance(owner, Loop):
                return self._next_item(owner, self.loadvar(expr.value.name), kind)
            if isinstance(kind, Loop) and expr.op == "getiter":
                return cgutils.alloca_once_value(self.builder, self._emit(start_loop, [expr.value], kind.cursor))
            if isinstance(owner, Staged):
                return self._attribute(owner, expr, kind)
            if isinstance(owner, types.Module) and expr.op == "getattr":
                own = self._rules.resolve_getattr(owner, expr.attr)
                if isinstance(own, Staged):
                    return self._constant(own, kind)
        return super().lower_expr(kind, expr)

    def _constant(self, own: types.Type, kind: types.Type) -> ir.Value:
        with tracing(self):
            return to_numba(self.context, from_numba(own, None), kind)

    def _emit(self, function: Any, operands: list[Any], kind: types.Type) -> ir.Value:
        kinds, values = [self.typeof(x.name) for x in operands], [self.loadvar(x.name) for x in operands]
        return emit(self, function, kinds, values, kind)

    def _attribute(self, owner: Staged, expr: Any, kind: types.Type) -> ir.Value:
        if isinstance(kind, Staged) and kind.shape.kind == "method" and kind.shape.parts == (owner.shape,):
            is_own_method = kind.shape.detail is getattr(owner.shape.detail, expr.attr, None)
            if is_own_method:  # it has its owner's registers, so there is nothing to unpack
                return self.loadvar(expr.value.name)
        return self._emit(getter(expr.attr), [expr.value], kind)

    def _next_item(self, loop: Loop, slot: ir.Value, pair: types.Pair) -> ir.Value:
        code, cursor = self.builder, ([loop.cursor], [self.builder.load(slot)])
        more = emit(self, getter("more"), *cursor, types.boolean)
        item = cgutils.alloca_once(code, self.context.get_value_type(pair.first_type))
        with code.if_then(more):
            code.store(emit(self, getter("item"), *cursor, pair.first_type), item)
        variable = cgutils.alloca_once_value(code, slot)  # so that the latch, which is added last, can reach it
        self._iterations.append((self._label, loop, variable, code.debug_metadata))
        return cgutils.make_anonymous_struct(code, [code.load(item), more])

    def _starts_with(self, header: int, label: int) -> bool:
        """Whether the loop with this header is the `for` that takes its next item in block `label`."""
        while not any(self.blocks[header].find_exprs("getiter")):
            if header == label or not isinstance(self.blocks[header].terminator, numba_ir.jump_types):
                return header == label
            header = self.blocks[header].terminator.target
        return False

    def _add_latch(self, body: Any, loop: Loop, variable: ir.Value) -> None:
        """Advance the cursor on the way back to the header. That is a C loop's form, which LLVM unrolls reliably."""
        code, header = self.builder, self.blkmap[body.header]
        latch = code.append_basic_block("latch")
        for label in body.body:
            self._exits[label].replace_usage(header, latch)
        with code.goto_block(latch):
            slot = code.load(variable)
            code.store(emit(self, advance_loop, [loop.cursor], [code.load(slot)], loop.cursor), slot)
            back_edge = code.branch(header)
        with tracing():
            unroll = getattr(from_numba(loop.cursor, None), "unroll", False)
        if unroll:  # the node must name itself first; the latch's name keeps llvmlite from sharing it among loops
            node = self.module.add_metadata([latch.name, self.module.add_metadata(["llvm.loop.unroll.full"])])
            node.operands = (node, node.operands[1])
            back_edge.set_metadata("llvm.loop", node)
