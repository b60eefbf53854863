/* Finished results as Python's values. Every array that is returned stays valid for good. */
#include "client/python/native/native.h"

#include <string.h>

static const char RESULT_CAPSULE[] = "bulkhead.result";

/* The bytes of one large array, which are the base of its ndarray. */
typedef struct {
    PyObject ob_base;
    PyObject *result;
    const bh_array *array;
} block;

static PyTypeObject *block_type;

static int block_get_buffer(PyObject *self, Py_buffer *view, int flags) {
    const bh_array *array = ((block *)self)->array;
    return PyBuffer_FillInfo(view, self, bh_array_data(array), (Py_ssize_t)bh_array_bytes(array), 0,
                             flags);
}

static void block_dealloc(PyObject *self) {
    Py_XDECREF(((block *)self)->result);
    PyObject_Free(self);
    Py_DECREF(block_type);
}

bool results_init(void) {
    static PyType_Slot slots[] = {
        {Py_bf_getbuffer, block_get_buffer}, {Py_tp_dealloc, block_dealloc}, {0, NULL}};
    static PyType_Spec spec = {.name = "bulkhead._native.Block",
                               .basicsize = sizeof(block),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    block_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return block_type != NULL;
}

static PyObject *raise_error(bh_status status, const char *message, bh_outcome outcome,
                             const char *report) {
    PyObject *error = PyObject_CallFunction(python.error, "syiz", bh_status_name(status), message,
                                            (int)outcome, report);
    if (error != NULL)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *raise_status(bh_status status, const char *message, bh_outcome outcome) {
    return raise_error(status, message, outcome, NULL);
}

static bool succeeded(const bh_result *result) {
    const bh_status status = bh_result_status(result);
    if (status != BH_OK)
        raise_error(status, bh_result_error(result), bh_result_outcome(result),
                    bh_result_report(result));
    return status == BH_OK;
}

static PyObject *shape_of(const bh_array *array) {
    PyObject *shape = PyTuple_New(bh_array_rank(array));
    for (int d = 0; shape != NULL && d < bh_array_rank(array); d++) {
        PyObject *length = PyLong_FromLongLong(bh_array_shape(array)[d]);
        if (length == NULL || PyTuple_SetItem(shape, d, length) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

/* Borrowed. */
static PyObject *dtype_of(const bh_array *array) {
    return PyTuple_GetItem(python.dtypes, (Py_ssize_t)bh_array_dtype(array) - 1);
}

static PyObject *copy_of(const bh_array *array, PyObject *shape, PyObject *dtype) {
    PyObject *copy = PyObject_CallFunctionObjArgs(python.empty, shape, dtype, NULL);
    Py_buffer view;
    if (copy == NULL || PyObject_GetBuffer(copy, &view, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(copy);
        return NULL;
    }
    memcpy(view.buf, bh_array_data(array), bh_array_bytes(array));
    PyBuffer_Release(&view);
    return copy;
}

static PyObject *view_of(const bh_array *array, PyObject *shape, PyObject *dtype,
                         PyObject *result) {
    block *bytes = PyObject_New(block, block_type);
    if (bytes == NULL)
        return NULL;
    bytes->result = Py_NewRef(result);
    bytes->array = array;
    PyObject *view = PyObject_CallFunctionObjArgs(python.ndarray, shape, dtype, bytes, NULL);
    Py_DECREF(bytes);
    return view;
}

/* How far a result has been read. */
typedef struct {
    PyObject *capsule; /* Owns the result. */
    const bh_result *result;
    const char *structure;
    size_t arrays;
} reader;

static PyObject *read_array(reader *from) {
    const bh_array *array = bh_result_array(from->result, from->arrays++);
    if (array == NULL)
        return raise_status(BH_ERR_PROTOCOL, "a result lacks an array", BH_OUTCOME_UNKNOWN);
    PyObject *dtype = dtype_of(array);
    PyObject *shape = dtype != NULL ? shape_of(array) : NULL;
    if (shape == NULL)
        return NULL;
    PyObject *value = bh_array_bytes(array) <= SHARED_SIZE
                          ? copy_of(array, shape, dtype)
                          : view_of(array, shape, dtype, from->capsule);
    Py_DECREF(shape);
    return value;
}

static PyObject *read_value(reader *from);

static PyObject *read_tuple(reader *from) {
    if (Py_EnterRecursiveCall(" in a result") != 0)
        return NULL;
    PyObject *items = PyList_New(0);
    while (items != NULL && *from->structure != ')') {
        PyObject *item = read_value(from);
        if (item == NULL || PyList_Append(items, item) < 0)
            Py_CLEAR(items);
        Py_XDECREF(item);
    }
    Py_LeaveRecursiveCall();
    if (items == NULL)
        return NULL;
    from->structure++;
    PyObject *tuple = PyList_AsTuple(items);
    Py_DECREF(items);
    return tuple;
}

static PyObject *read_value(reader *from) {
    switch (*from->structure++) {
    case 'a':
        return read_array(from);
    case '(':
        return read_tuple(from);
    case 'n':
        Py_RETURN_NONE;
    default:
        return raise_status(BH_ERR_PROTOCOL, "a result is malformed", BH_OUTCOME_UNKNOWN);
    }
}

static void free_result(PyObject *capsule) {
    bh_result_free(PyCapsule_GetPointer(capsule, RESULT_CAPSULE));
}

PyObject *query_value(bh_result *result) {
    reader from = {.result = result, .structure = bh_result_structure(result)};
    if (!succeeded(result) ||
        (from.capsule = PyCapsule_New(result, RESULT_CAPSULE, free_result)) == NULL) {
        bh_result_free(result);
        return NULL;
    }
    PyObject *value = *from.structure == '\0' ? Py_NewRef(Py_None) : read_value(&from);
    Py_DECREF(from.capsule);
    return value;
}

PyObject *listing_value(bh_result *result) {
    const size_t count = bh_result_count(result);
    PyObject *list = succeeded(result) ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; list != NULL && i < count; i++) {
        const bh_array *array = bh_result_array(result, i);
        PyObject *entry = Py_BuildValue("sONN", bh_array_name(array), dtype_of(array),
                                        shape_of(array), PyBool_FromLong(bh_array_damaged(array)));
        if (entry == NULL || PyList_SetItem(list, (Py_ssize_t)i, entry) < 0)
            Py_CLEAR(list);
    }
    bh_result_free(result);
    return list;
}

PyObject *json_value(bh_result *result) {
    PyObject *text = succeeded(result) ? Py_BuildValue("y", bh_result_json(result)) : NULL;
    bh_result_free(result);
    return text;
}
