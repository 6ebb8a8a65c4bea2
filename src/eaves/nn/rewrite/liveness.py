"""Which reads of a local variable are its last. A result may be fused away only if nothing reads it later.

This is the usual backward analysis over structured code. Where it is unsure, it takes a variable to be live.
"""

import ast
from collections import Counter
from dataclasses import dataclass, field, replace

Names = frozenset[str]

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def last_reads(definition: ast.FunctionDef) -> set[ast.Name]:
    analysis = _Analysis()
    analysis.block(definition.body, frozenset())
    return analysis.last


@dataclass(frozen=True)
class _Analysis:
    """Each method takes the variables that are live after a piece of code, and returns those live before it."""

    last: set[ast.Name] = field(default_factory=set)
    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_error: Names = frozenset()

    def block(self, statements: list[ast.stmt], live: Names) -> Names:
        for statement in reversed(statements):
            live = self._statement(statement, live | self.on_error)
        return live

    def _statement(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                return self._reads(value, live - _names(*targets))
            case ast.AugAssign(ast.Name(name), _, value):
                return self._reads(value, live | {name})
            case ast.Return(value) if value is not None:
                return self._reads(value, self.on_error)
            case ast.Break():
                return self.on_break
            case ast.Continue():
                return self.on_continue
            case ast.If(test, body, orelse):
                return self._reads(test, self.block(body, live) | self.block(orelse, live))
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.With(items, body):
                # A context manager may swallow an error, and so skip the rest of its body.
                return replace(self, on_error=live).block(body, live) | _names(*items)
            case ast.Try(body, handlers, orelse, finalbody):
                live |= self.on_break | self.on_continue | _names(*handlers, *finalbody)
                return replace(self, on_error=live).block(body + orelse, live) | live
            case ast.Match(subject, cases):
                arms = [self.block(case.body, live) | _names(case.pattern, case.guard or ast.Pass()) for case in cases]
                return live.union(*arms) | _names(subject)
        return self._reads(node, live)

    def _loop(self, node: ast.For | ast.While, live: Names) -> Names:
        at_head = self.block(node.orelse, live) | _names(node.test if isinstance(node, ast.While) else node.target)
        # The first pass finds what the next iteration reads, and the second decides with that knowledge.
        for last in (set(), self.last):
            at_head |= replace(self, last=last, on_break=live, on_continue=at_head).block(node.body, at_head)
        return at_head | _names(node.iter) if isinstance(node, ast.For) else at_head

    def _reads(self, node: ast.AST, live: Names) -> Names:
        if isinstance(node, ast.IfExp):
            return self._reads(node.test, self._reads(node.body, live) | self._reads(node.orelse, live))
        reads = [each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)]
        counts = Counter(read.id for read in reads)
        # A comprehension reads its variables again at each turn.
        repeated = live | _names(*(each for each in ast.walk(node) if isinstance(each, _COMPREHENSIONS)))
        self.last.update(read for read in reads if counts[read.id] == 1 and read.id not in repeated)
        return live.union(counts)


def _names(*nodes: ast.AST) -> Names:
    return frozenset(each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
