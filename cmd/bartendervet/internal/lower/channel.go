package lower

import (
	"go/token"
	"slices"

	"golang.org/x/tools/go/ssa"

	"github.com/bartender/bartender/cmd/bartendervet/internal/blocking"
	"github.com/bartender/bartender/cmd/bartendervet/internal/ir"
)

func (b *functionBuilder) addChannelOperation(pos token.Pos, name, advice string, args ...ir.Register) {
	b.addStep(&ir.Step{Op: ir.OpChannel, Name: name, Advice: advice, Args: args, Position: b.locate(pos)})
}

func (b *functionBuilder) addSend(send *ssa.Send) {
	if !b.testsLength(send.Chan) {
		b.addChannelOperation(send.Pos(), "channel send", blocking.AdviceSend, b.getRegister(send.Chan))
	}
}

func (b *functionBuilder) addReceive(receive *ssa.UnOp) {
	b.addDefinition(receive, &ir.Step{Op: ir.OpUnknown})
	if call, ok := receive.X.(*ssa.Call); ok && call.Call.IsInvoke() && call.Call.Method.FullName() == "(context.Context).Done" {
		b.addChannelOperation(receive.Pos(), "receive from ctx.Done()", blocking.AdviceDone)
	} else if !b.testsLength(receive.X) && !b.releasesSemaphore(receive) {
		b.addChannelOperation(receive.Pos(), "channel receive", blocking.AdviceReceive)
	}
}

func (b *functionBuilder) addSelect(statement *ssa.Select) {
	if statement.Blocking {
		b.addChannelOperation(statement.Pos(), "select without default", blocking.AdviceSelect)
	}
}

// testsLength reports whether the function calls len(channel). With no other fiber running, that
// can prove that an operation does not block.
func (b *functionBuilder) testsLength(channel ssa.Value) bool {
	for instruction := range iterateInstructions(b.source) {
		if call, ok := instruction.(*ssa.Call); ok && getBuiltinName(call) == "len" && formatPath(call.Call.Args[0]) == formatPath(channel) {
			return true
		}
	}
	return false
}

// releasesSemaphore reports whether receive discards a value that its function, or the enclosing
// one, can have sent on the same channel.
func (b *functionBuilder) releasesSemaphore(receive *ssa.UnOp) bool {
	if len(*receive.Referrers()) > 0 {
		return false
	}
	isSameChannel := func(channel ssa.Value) bool { return formatPath(channel) == formatPath(receive.X) }
	for function := b.source; function != nil; function = function.Parent() {
		for instruction := range iterateInstructions(function) {
			statement, ok := instruction.(*ssa.Select)
			if ok && slices.ContainsFunc(statement.States, func(state *ssa.SelectState) bool { return state.Send != nil && isSameChannel(state.Chan) }) {
				return true
			}
		}
	}
	return false
}
