// What a product needs whatever its weight. A kernel of several weights includes this itself, and sets `is_nested`.
/*% include "common/ptx.cuh" %*/
/*% include "common/common.cuh" %*/
/*% include "common/mma.cuh" %*/
/*% include "common/any_float.cuh" %*/
