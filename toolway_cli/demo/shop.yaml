openapi: 3.1.0
info:
  title: Tea shop
  version: "1"
  description: Products, customers and orders of a small online shop.
security:
  - token: []
paths:
  /products:
    get:
      operationId: listProducts
      summary: List the products on sale, with their prices and stock.
      parameters:
        - {name: name, in: query, description: Part of the name., schema: {type: string}}
        - {name: category, in: query, schema: {enum: [tea, teaware], type: string}}
      responses:
        "200":
          description: The products.
          content:
            application/json:
              schema:
                type: object
                properties:
                  products: {type: array, items: {$ref: "#/components/schemas/Product"}}
    post:
      operationId: createProduct
      summary: Add a product to the catalog.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Product"}
      responses: {"200": {$ref: "#/components/responses/Product"}}
  /products/{productId}:
    parameters:
      - {name: productId, in: path, required: true, schema: {type: string, examples: [prd_1001]}}
    get:
      operationId: getProduct
      summary: Get one product.
      responses: {"200": {$ref: "#/components/responses/Product"}}
    patch:
      operationId: updateProduct
      summary: Change a product's price, or restock it.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                priceCents: {type: integer, minimum: 0}
                stock: {type: integer, minimum: 0}
      responses: {"200": {$ref: "#/components/responses/Product"}}
  /customers:
    get:
      operationId: listCustomers
      summary: Find customers by name or email address.
      parameters:
        - {name: name, in: query, description: Part of the name., schema: {type: string}}
        - {name: email, in: query, schema: {type: string}}
      responses:
        "200":
          description: The customers.
          content:
            application/json:
              schema:
                type: object
                properties:
                  customers: {type: array, items: {$ref: "#/components/schemas/Customer"}}
    post:
      operationId: createCustomer
      summary: Register a new customer.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Customer"}
      responses: {"200": {$ref: "#/components/responses/Customer"}}
  /customers/{customerId}:
    parameters:
      - {name: customerId, in: path, required: true, schema: {type: string, examples: [cus_1001]}}
    get:
      operationId: getCustomer
      summary: Get one customer.
      responses: {"200": {$ref: "#/components/responses/Customer"}}
    delete:
      operationId: deleteCustomer
      summary: Erase a customer's account for good.
      responses: {"200": {$ref: "#/components/responses/Customer"}}
  /orders:
    get:
      operationId: listOrders
      summary: List orders, by status or by customer.
      parameters:
        - {name: status, in: query, schema: {$ref: "#/components/schemas/Status"}}
        - {name: customerId, in: query, schema: {type: string}}
      responses:
        "200":
          description: The orders.
          content:
            application/json:
              schema:
                type: object
                properties:
                  orders: {type: array, items: {$ref: "#/components/schemas/Order"}}
    post:
      operationId: createOrder
      summary: Place and pay for an order, so that a customer buys a product.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Order"}
      responses: {"200": {$ref: "#/components/responses/Order"}}
  /orders/{orderId}:
    parameters: [{$ref: "#/components/parameters/orderId"}]
    get:
      operationId: getOrder
      summary: Get one order, to track where it is.
      responses: {"200": {$ref: "#/components/responses/Order"}}
  /orders/{orderId}/shipment:
    parameters: [{$ref: "#/components/parameters/orderId"}]
    post:
      operationId: shipOrder
      summary: Send a paid order's parcel with a carrier.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [carrier]
              properties:
                carrier: {enum: [post, courier], type: string}
      responses: {"200": {$ref: "#/components/responses/Order"}}
  /orders/{orderId}/refund:
    parameters: [{$ref: "#/components/parameters/orderId"}]
    post:
      operationId: refundOrder
      summary: Refund a delivered order, paying the money back to the customer.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [reason]
              properties:
                reason: {enum: [damaged, late, unwanted], type: string}
      responses: {"200": {$ref: "#/components/responses/Order"}}
  /orders/{orderId}/cancel:
    parameters: [{$ref: "#/components/parameters/orderId"}]
    post:
      operationId: cancelOrder
      summary: Cancel an order that has not been shipped.
      responses: {"200": {$ref: "#/components/responses/Order"}}
  /reports/sales:
    get:
      operationId: getSalesReport
      summary: Total the revenue and the number of orders.
      responses:
        "200": {description: The totals.}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  parameters:
    orderId: {name: orderId, in: path, required: true, schema: {type: string, examples: [ord_1001]}}
  responses:
    Product:
      description: The product.
      content: {application/json: {schema: {$ref: "#/components/schemas/Product"}}}
    Customer:
      description: The customer.
      content: {application/json: {schema: {$ref: "#/components/schemas/Customer"}}}
    Order:
      description: The order.
      content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}
  schemas:
    Status: {enum: [paid, shipped, delivered, refunded, cancelled], type: string}
    Product:
      type: object
      required: [name, category, priceCents, stock]
      properties:
        id: {type: string, readOnly: true}
        name: {type: string}
        category: {enum: [tea, teaware], type: string}
        priceCents: {type: integer, minimum: 0}
        stock: {type: integer, minimum: 0}
    Customer:
      type: object
      required: [name, email]
      properties:
        id: {type: string, readOnly: true}
        name: {type: string}
        email: {type: string, format: email}
    Order:
      type: object
      required: [customerId, productId, quantity]
      properties:
        id: {type: string, readOnly: true}
        customerId: {type: string}
        productId: {type: string}
        quantity: {type: integer, minimum: 1}
        status: {$ref: "#/components/schemas/Status", readOnly: true}
        totalCents: {type: integer, readOnly: true}
