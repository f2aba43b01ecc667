// Package movetest moves a namespace through every broker and back, while programs run and the mover is
// killed. It takes minutes, so it needs the build tag "move". Run it with make test-move.
package movetest
