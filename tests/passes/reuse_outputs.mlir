// RUN: rockfuse opt %s --pass reuse_outputs | FileCheck %s

// The first GEMM's result is an output, and the second GEMM reads it there.

// CHECK: %[[HIDDEN:.+]] = "rock.gemm"
// CHECK: %[[SAVED:.+]] = "rock.copy"(%[[HIDDEN]])
// CHECK: "rock.gemm"(%[[SAVED]], %[[SAVED]])
// CHECK: "rock.output"(%[[SAVED]]) {{.*}}name = "saved"

!square = tensor<1x64x64xf16>
#port = {shape = [1, 64, 64], layout = {order = [0, 1, 2], block = 1}}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = #port} : () -> !square
    %hidden = "rock.gemm"(%x, %x) {precision = "f16"} : (!square, !square) -> !square
    %last = "rock.gemm"(%hidden, %hidden) {precision = "f16"} : (!square, !square) -> !square
    %y = "rock.copy"(%last) : (!square) -> !square
    "rock.output"(%y) {name = "y", interface = #port} : (!square) -> ()
    %saved = "rock.copy"(%hidden) : (!square) -> !square
    "rock.output"(%saved) {name = "saved", interface = #port} : (!square) -> ()
    return
  }
}
