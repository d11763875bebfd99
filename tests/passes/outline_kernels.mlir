// RUN: rockfuse opt %s --pass outline_kernels | FileCheck %s

// Each GEMM takes the op after it as its epilogue. The two kernels are alike, so they share a
// function, which is named after the ops' labels.

// CHECK-LABEL: func.func @main
// CHECK: %[[X:.+]] = "rock.input"
// CHECK: call @[[LAYER:matmul_exp_[0-9a-f]+]](%[[X]], %[[HIDDEN:[0-9]+]])
// CHECK: call @[[LAYER]](%[[HIDDEN]], %[[Y:[0-9]+]])
// CHECK: "rock.output"(%[[Y]])
// CHECK: func.func private @[[LAYER]]{{.*}}fused = ["matmul", "exp"]
// CHECK-NEXT: "rock.gemm"(%arg0, %arg0)
// CHECK-NEXT: %[[EXP:.+]] = math.exp
// CHECK-NEXT: "rock.store"(%[[EXP]], %arg1)
// CHECK-NOT: func.func

!square = tensor<1x64x64xf16>
#port = {shape = [1, 64, 64], layout = {order = [0, 1, 2], block = 1}}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = #port} : () -> !square
    %0 = "rock.gemm"(%x, %x) {precision = "f16"} : (!square, !square) -> !square loc("matmul")
    %1 = math.exp %0 : !square loc("exp")
    %2 = "rock.gemm"(%1, %1) {precision = "f16"} : (!square, !square) -> !square loc("matmul")
    %3 = math.exp %2 : !square loc("exp")
    "rock.output"(%3) {name = "y", interface = #port} : (!square) -> ()
    return
  }
}
