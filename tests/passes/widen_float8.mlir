// RUN: rockfuse opt %s --pass widen_float8 | FileCheck %s

// gfx942 multiplies the FNUZ forms. It takes OCP's as f16.

// CHECK: "rock.gemm"(%arg0, %arg0)
// CHECK: arith.extf %arg1
// CHECK: arith.truncf {{.*}} to tensor<1x16x32xf16>
// CHECK: "rock.gemm"{{.*}}(tensor<1x16x32xf16>, tensor<1x16x32xf16>) -> tensor<1x16x16xf32>

!fnuz = tensor<1x16x32xf8E4M3FNUZ>
!ocp = tensor<1x16x32xf8E4M3FN>
!sums = tensor<1x16x16xf32>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !fnuz, %b: !ocp) -> (!sums, !sums) {
    %native = "rock.gemm"(%a, %a) : (!fnuz, !fnuz) -> !sums
    %widened = "rock.gemm"(%b, %b) : (!ocp, !ocp) -> !sums
    return %native, %widened : !sums, !sums
  }
}
