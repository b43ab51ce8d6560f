// Uses the Go SDK as an application does. The environment names the endpoint.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/feature/dynamodb/attributevalue"
	"github.com/aws/aws-sdk-go-v2/feature/dynamodb/expression"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
)

type Order struct {
	Customer string
	Number   int
	Tags     []string `dynamodbav:",stringset"`
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx, table := context.Background(), aws.String("go-orders")
	db := dynamodb.New(dynamodb.Options{
		Region:           "us-east-1",
		Credentials:      credentials.NewStaticCredentialsProvider("test", "test", ""),
		EndpointResolver: dynamodb.EndpointResolverFromURL(os.Getenv("AWS_ENDPOINT_URL_DYNAMODB")),
	})
	must(db.CreateTable(ctx, &dynamodb.CreateTableInput{
		TableName:   table,
		BillingMode: types.BillingModePayPerRequest,
		KeySchema: []types.KeySchemaElement{
			{AttributeName: aws.String("Customer"), KeyType: types.KeyTypeHash},
			{AttributeName: aws.String("Number"), KeyType: types.KeyTypeRange},
		},
		AttributeDefinitions: []types.AttributeDefinition{
			{AttributeName: aws.String("Customer"), AttributeType: types.ScalarAttributeTypeS},
			{AttributeName: aws.String("Number"), AttributeType: types.ScalarAttributeTypeN},
		},
	}))
	must(0, dynamodb.NewTableExistsWaiter(db).Wait(ctx, &dynamodb.DescribeTableInput{TableName: table}, time.Minute))

	var puts []types.TransactWriteItem
	for number := 8; number < 13; number++ {
		puts = append(puts, types.TransactWriteItem{Put: &types.Put{
			TableName:           table,
			Item:                must(attributevalue.MarshalMap(Order{"ada", number, []string{"paid"}})),
			ConditionExpression: aws.String("attribute_not_exists(Customer)"),
		}})
	}
	must(db.TransactWriteItems(ctx, &dynamodb.TransactWriteItemsInput{TransactItems: puts}))
	var canceled *types.TransactionCanceledException
	if _, err := db.TransactWriteItems(ctx, &dynamodb.TransactWriteItemsInput{TransactItems: puts}); errors.As(err, &canceled) {
		fmt.Println(*canceled.CancellationReasons[0].Code)
	}

	wanted := expression.Key("Customer").Equal(expression.Value("ada")).
		And(expression.Key("Number").GreaterThan(expression.Value(8)))
	built := must(expression.NewBuilder().WithKeyCondition(wanted).Build())
	pages := dynamodb.NewQueryPaginator(db, &dynamodb.QueryInput{
		TableName:                 table,
		Limit:                     aws.Int32(3),
		KeyConditionExpression:    built.KeyCondition(),
		ExpressionAttributeNames:  built.Names(),
		ExpressionAttributeValues: built.Values(),
	})
	for pages.HasMorePages() {
		var orders []Order
		must(0, attributevalue.UnmarshalListOfMaps(must(pages.NextPage(ctx)).Items, &orders))
		fmt.Println(orders)
	}
}
