"""Rewrites a function so that an evaluator sees its calls and operators. Its branches, loops and `with` blocks stay.

    y = self.norm(conv(x))          y = _eaves.call(_eaves.method(self, "norm"), _eaves.call(conv, _eaves.share(x)))
    y += x                    ->    y = _eaves.operate("iadd", y, x)
    return torch.relu(y)            return _eaves.call(torch.relu, y)

The evaluator may answer with a lazy value, which lives only in local variables. Every construct that is not listed here
first has the evaluator run what is pending, and sees real values only.
"""

import ast
import copy
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from eaves.nn.rewrite.liveness import last_reads

EVALUATOR = "_eaves"
"""The name of the keyword-only parameter that a rewritten function gains."""

Node = TypeVar("Node", bound=ast.AST)

_RUN_LATER = (ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
"""The code of these may run at any time, so it stays as it is."""
_VIEWS = ("items", "values", "children", "named_children")
_METADATA = ("shape", "ndim", "dtype", "device")
_READ_THEIR_ARGUMENT = ("len", "range", "float", "int", "bool")
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitXor: "xor"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_"},
}
"""The names of Python's binary operators in the module `operator`."""


def rewrite(definition: ast.FunctionDef, function: FunctionType) -> None:
    """Rewrite the definition of `function` in place. Any argument of the new function may be a lazy value."""
    arguments = definition.args
    named = [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
    rewriter = _Rewriter(definition, function, named)
    unwrapping = {name: "unwrap" for name in named if name not in rewriter.tracked and name != rewriter.receiver}
    unwrapping |= {each.arg: "unwrap_all" for each in (arguments.vararg, arguments.kwarg) if each is not None}
    prologue = [_assign(name, _ask(how, definition, _load(name)), definition) for name, how in unwrapping.items()]
    definition.body = prologue + rewriter.block(definition.body)
    # The compiled function takes its defaults from the original, so none of these is ever evaluated.
    definition.decorator_list, definition.returns, arguments.defaults = [], None, []
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.kwonlyargs.append(ast.arg(EVALUATOR))
    arguments.kw_defaults = [None] * len(arguments.kwonlyargs)


def _ask(method: str, at: ast.AST, *arguments: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    """A call of one of the evaluator's methods, which tracebacks place at the node `at`."""
    callee = ast.Attribute(_load(EVALUATOR), method, ast.Load())
    return ast.copy_location(ast.Call(ast.copy_location(callee, at), list(arguments), keywords or []), at)


def _flush(at: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Expr(_ask("flush", at)), at)


def _after_flush(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.BoolOp(ast.Or(), [_ask("flush", node), node]), node)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr, at: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _with(node: Node, **fields: Any) -> Node:
    vars(node).update(fields)
    return node


class _Rewriter(ast.NodeTransformer):
    """There are three ways to evaluate an expression.

    `lazy` may give a lazy value. `real` gives a real value, and leaves operations pending if it can. `visit` is for
    where nothing is pending, and leaves nothing pending.

    Attributes:
        tracked: The local variables that may hold a lazy value. No other scope can read them.
        receiver: The parameter of a method that takes its object, and so never gets a lazy value.
    """

    def __init__(self, definition: ast.FunctionDef, function: FunctionType, parameters: list[str]) -> None:
        nodes = [node for statement in definition.body for node in ast.walk(statement)]
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        scopes: list[ast.AST] = [node for node in nodes if isinstance(node, (*_RUN_LATER, ast.pattern))]
        scopes += [node.target for node in nodes if isinstance(node, ast.comprehension)]
        captured = {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}
        code = function.__code__
        own = {*code.co_varnames, *code.co_cellvars}
        is_in_class = code.co_qualname.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
        self.receiver = "self" if is_in_class and parameters[:1] == ["self"] and "self" not in assigned else None
        self.tracked = (assigned.union(parameters) & own) - captured - {self.receiver} - {*code.co_freevars}
        self._free, self._locals = {*code.co_freevars}, own | assigned
        self._globals, self._last_reads = function.__globals__, last_reads(definition)

    # Statements.

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [each for statement in statements for each in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                return [_assign(name, self.lazy(value) if name in self.tracked else self.real(value), node)]
            case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                return [_with(node, value=self.real(value))]
            case ast.Assign(targets, value):
                return [_with(node, value=self._strict(value), targets=list(map(self.visit, targets)))]
            case ast.AugAssign():
                return self._augmented(node)
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                return [_with(node, value=self.lazy(value))]
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                return [_with(node, test=self._test(test), body=self.block(body), orelse=self.block(orelse))]
            case ast.For(target, items, body, orelse) if _binds_only_names(target):
                return [_with(node, iter=self._iterable(items), body=self.block(body), orelse=self.block(orelse))]
            case ast.With(items, body):
                return [_flush(node), _with(node, items=list(map(self.visit, items)), body=self._enclosed(body))]
            case ast.Try(body, handlers, orelse, finalbody):
                handlers = [_with(each, body=self._enclosed(each.body)) for each in handlers]
                body, orelse, finalbody = (part and self._enclosed(part) for part in (body, orelse, finalbody))
                for handler in handlers:
                    handler.type = handler.type and self.visit(handler.type)
                return [_flush(node), _with(node, body=body, handlers=handlers, orelse=orelse, finalbody=finalbody)]
            case ast.Match(subject, cases):
                for case in cases:
                    _with(case, guard=case.guard and self.visit(case.guard), body=self.block(case.body))
                return [_with(node, subject=self._strict(subject))]
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Return() | ast.Global() | ast.Nonlocal():
                return [node]
        return [_flush(node), self.visit(node)]

    def _enclosed(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """An operation must run inside the `with` or `try` that it was called in."""
        first = body[0]
        return [ast.copy_location(ast.Try(self.block(body), [], [], [_flush(first)]), first)]

    def _augmented(self, node: ast.AugAssign) -> list[ast.stmt]:
        """`target += value` and its kin. The parts of a target are evaluated once, so they go into variables."""
        operator, target = ast.Constant(f"i{_OPERATORS[type(node.op)].rstrip('_')}"), node.target
        if isinstance(target, ast.Name):
            result = _ask("operate", node, operator, _load(target.id), self.lazy(node.value))
            return [_assign(target.id, result if target.id in self.tracked else _ask("unwrap", node, result), node)]
        parts = {"value": "_eaves_owner"} | ({"slice": "_eaves_index"} if isinstance(target, ast.Subscript) else {})
        setup = [_assign(name, self.visit(getattr(target, part)), node) for part, name in parts.items()]
        fields = {part: _load(name) for part, name in parts.items()}
        old, new = (_with(copy.copy(target), **fields, ctx=context) for context in (ast.Load(), ast.Store()))
        result = _ask("value", node, _ask("operate", node, operator, old, self.lazy(node.value)))
        forget = ast.Delete([ast.Name(name, ast.Del()) for name in parts.values()])
        return [_flush(node), *setup, *(ast.copy_location(each, node) for each in (ast.Assign([new], result), forget))]

    # Expressions.

    def lazy(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name(name) if name in self.tracked:
                return node if node in self._last_reads else _ask("share", node, node)
            case ast.BinOp(left, operator, right):
                return _ask(
                    "operate", node, ast.Constant(_OPERATORS[type(operator)]), self.lazy(left), self.lazy(right)
                )
            case ast.IfExp(test, body, orelse):
                return _with(node, test=self._test(test), body=self.lazy(body), orelse=self.lazy(orelse))
            case ast.Call():
                return self._call(node)
        return self.real(node)

    def real(self, node: ast.expr) -> ast.expr:
        if self._may_be_lazy(node):
            return _ask("unwrap", node, node if isinstance(node, ast.Name) else self.lazy(node))
        match node:
            case ast.Name() | ast.Constant():
                return node
            case ast.Attribute(ast.Name(variable) as owner, name) if name in _METADATA and variable in self.tracked:
                return _ask("metadata", node, owner, ast.Constant(name))
            case ast.Attribute(owner, name):
                is_namespace = self._is_namespace(owner)
                return node if is_namespace else _ask("attribute", node, self.real(owner), ast.Constant(name))
            case ast.Subscript(container, index):
                return _with(node, value=self._read(container), slice=self._read(index))
            case ast.JoinedStr(parts):
                return _with(node, values=list(map(self.real, parts)))
            case ast.FormattedValue(value, _, None):
                return _with(node, value=self._read(value))
            case ast.FormattedValue():
                return _with(node, value=self._strict(node.value), format_spec=self.visit(node.format_spec))
            case ast.Slice(lower, upper, step):
                lower, upper, step = (each and self._read(each) for each in (lower, upper, step))
                return _with(node, lower=lower, upper=upper, step=step)
            case ast.Tuple(items) | ast.List(items):
                return _with(node, elts=list(map(self.real, items)))
            case ast.Starred(items):
                return _with(node, value=self._iterable(items))
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
            case ast.Compare(left, operators, others):
                operand = self.real if all(isinstance(each, (ast.Is, ast.IsNot)) for each in operators) else self._read
                return _with(node, left=operand(left), comparators=list(map(operand, others)))
            case ast.BoolOp(_, values):
                return _with(node, values=list(map(self._test, values)))
            case ast.UnaryOp(_, value):
                return _with(node, operand=self._test(value))
        return _after_flush(self.visit(node))

    def visit(self, node: Any) -> Any:
        if isinstance(node, _RUN_LATER) or (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)):
            return node
        if isinstance(node, ast.AugAssign):
            return ast.copy_location(ast.If(ast.Constant(True), [*self._augmented(node), _flush(node)], []), node)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return _with(node, value=_ask("written", node, self.visit(node.value)), slice=self.visit(node.slice))
        return self._strict(node) if self._may_be_lazy(node) else self.generic_visit(node)

    def _strict(self, node: ast.expr) -> ast.expr:
        return _ask("value", node, self.lazy(node))

    def _may_be_lazy(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.tracked
        return isinstance(node, (ast.Call, ast.IfExp, ast.BinOp))

    def _read(self, node: ast.expr) -> ast.expr:
        """An operand whose value is used. A tensor may show what a pending operation would have written."""
        if isinstance(node, (ast.Constant, ast.Slice)):
            return self.real(node)
        if isinstance(node, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in node.elts):
            return _with(node, elts=list(map(self._read, node.elts)))
        return _ask("read", node, self.real(node))

    def _test(self, node: ast.expr) -> ast.expr:
        return self.real(node) if isinstance(node, (ast.Compare, ast.BoolOp, ast.UnaryOp)) else self._read(node)

    def _iterable(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(callee, arguments, keywords) if self._is_builtin(callee, "zip"):
                return _with(node, args=list(map(self._iterable, arguments)), keywords=self._read_all(keywords))
            case ast.Call(callee, [items, *start], keywords) if self._is_builtin(callee, "enumerate"):
                arguments = [self._iterable(items), *map(self._read, start)]
                return _with(node, args=arguments, keywords=self._read_all(keywords))
            case ast.Call(ast.Attribute(container, view), [], []) if view in _VIEWS:
                return _ask("iterate", node, self.real(container), ast.Constant(view))
            case ast.Starred(items):
                return _with(node, value=self._strict(items))
        return _ask("iterate", node, self.real(node))

    def _read_all(self, keywords: list[ast.keyword]) -> list[ast.keyword]:
        return [_with(each, value=self._read(each.value)) for each in keywords]

    # Calls.

    def _call(self, node: ast.Call) -> ast.expr:
        callee, arguments, keywords = node.func, node.args, node.keywords
        is_plain = not keywords and not any(isinstance(each, ast.Starred) for each in arguments)
        if is_plain and len(arguments) >= 2 and self._is_builtin(callee, "getattr", "hasattr"):
            return _ask("reflect", node, callee, *map(self.real, arguments))
        if is_plain and self._is_builtin(callee, "isinstance"):
            return _with(node, args=list(map(self.real, arguments)))
        if is_plain and len(arguments) == 1 and self._is_builtin(callee, *_READ_THEIR_ARGUMENT):
            if isinstance(arguments[0], (ast.Name, ast.Attribute)):
                return _with(node, args=[self._read(arguments[0])])
        elif self._may_concern_tensors(node):
            keywords = [_with(each, value=(self.lazy if each.arg else self._read)(each.value)) for each in keywords]
            return _ask("call", node, self._callee(callee), *map(self.lazy, arguments), keywords=keywords)
        # The call stays in this frame, where `super`, warnings and loggers expect their caller.
        _with(node, args=list(map(self.visit, arguments)), keywords=list(map(self.visit, keywords)))
        if self._is_builtin(callee, "super"):
            return _after_flush(node)
        return _with(node, func=_ask("value", callee, self.real(callee)))

    def _may_concern_tensors(self, call: ast.Call) -> bool:
        callee = call.func
        if isinstance(callee, ast.Attribute):
            if _is_standard(self._global_value(callee.value)):
                return False
            if self._may_be_lazy(callee.value) or callee.attr.endswith("_"):
                return True
        elif isinstance(callee, ast.Name) and self._is_builtin(callee, callee.id):
            return False
        first = next(iter([*call.args, *(keyword.value for keyword in call.keywords)]), None)
        return not isinstance(first, (ast.Constant, ast.JoinedStr))

    def _callee(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name(name):  # No tensor is called, so a local variable needs no unwrapping.
                return _ask("helper", node, node) if name not in self._locals else node
            case ast.Attribute(owner) if self._is_namespace(owner):
                is_of_pytorch = self._global_value(owner).__name__.partition(".")[0] == "torch"
                return node if is_of_pytorch else _ask("helper", node, node)
            case ast.Attribute(owner, name):
                return _ask("method", node, self.lazy(owner), ast.Constant(name))
        return self.real(node)

    # Global names.

    def _is_builtin(self, node: ast.expr, *names: str) -> bool:
        return (
            isinstance(node, ast.Name) and node.id in names and self._is_global(node) and node.id not in self._globals
        )

    def _is_global(self, node: ast.Name) -> bool:
        return node.id not in self._locals and node.id not in self._free

    def _is_namespace(self, node: ast.expr) -> bool:
        return isinstance(self._global_value(node), ModuleType)

    def _global_value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and self._is_namespace(node.value):
            return inspect.getattr_static(self._global_value(node.value), node.attr, None)
        return self._globals.get(node.id) if isinstance(node, ast.Name) and self._is_global(node) else None


def _is_standard(value: Any) -> bool:
    """Whether a global is a module of the standard library, or an object from one, such as a logger."""
    home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return value is not None and home != "builtins" and home.partition(".")[0] in sys.stdlib_module_names


def _binds_only_names(target: ast.expr) -> bool:
    return not any(isinstance(node, (ast.Attribute, ast.Subscript)) for node in ast.walk(target))
